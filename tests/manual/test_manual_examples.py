import pytest
from support import run_examples


def test_the_manuals_examples_run():
    run_examples("manual-controls.md")


@pytest.mark.long
def test_they_run_on_a_device_too():
    run_examples("manual-controls.md", setup="import simulator; simulator.install_private_use()")
