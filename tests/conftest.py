import os

import pytest

# A session would otherwise manage the machine's GPU, in these tests and in their child processes.
if not os.environ.get("EBBTIDE_TEST_HARDWARE"):
    os.environ["CUDA_VISIBLE_DEVICES"] = ""

# A tight test leaves tensors some tens of MiB. The release of unused code would multiply that, and
# shift the process's size for later tests. It has tests of its own, in fresh processes.
os.environ.setdefault("EBBTIDE_DISABLE", "code_release")

pytest.register_assert_rewrite("support")
