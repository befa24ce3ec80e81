import os

import pytest

# A session would otherwise manage the machine's GPU, in these tests and in their child processes.
if not os.environ.get("EBBTIDE_TEST_HARDWARE"):
    os.environ["CUDA_VISIBLE_DEVICES"] = ""

pytest.register_assert_rewrite("support")
