"""A refusal comes at once and reaches the user, and Ctrl-C is not kept waiting."""

import _thread
import functools
import signal
import threading
import warnings

import numpy as np
import pytest
import torch
from commands import EBBTIDE, call, write
from support import MiB, assert_bit_identical, pattern, swapped_out, tight_session

import ebbtide


def test_a_product_that_is_too_large_is_refused_without_running_on_disk():
    with tight_session(must_evict=False) as session:
        with pytest.raises(ebbtide.BudgetError, match="aten::mm needs more than") as caught:
            torch.ones(4096, 64) @ torch.ones(64, 16384)
        stats = session.stats()
    assert stats.spilled_bytes == stats.swapped_out_bytes == 0
    assert caught.value.needed_bytes > stats.budget_bytes + 200 * MiB


def without_a_disk():
    """A new tensor that does not fit has nowhere to go."""
    return tight_session(must_evict=False, disk_budget=0)


def test_batch_size_finders_retry():
    from accelerate.utils.memory import should_reduce_batch_size
    from lightning.pytorch.utilities.memory import is_oom_error

    with without_a_disk(), pytest.raises(ebbtide.BudgetError) as caught:
        torch.ones(1 << 30)
    assert should_reduce_batch_size(caught.value)
    assert is_oom_error(caught.value)


def test_one_element_of_a_storage_is_read_with_no_room():
    """safetensors indexes a storage, in code that would turn a refusal into a ValueError."""
    tensor = pattern(64)
    expected = tensor.untyped_storage()[5]
    with tight_session():
        swapped_out(tensor)
        assert tensor.untyped_storage()[5] == expected


class Greedy:
    """A sequence whose items do not fit. torch.tensor replaces whatever they raise."""

    def __len__(self):
        return 1

    __getitem__ = staticmethod(functools.partial(torch.full, (1 << 30,)))


def test_a_refusal_that_native_code_has_replaced_comes_out_of_the_block():
    with pytest.raises(ebbtide.BudgetError) as caught, without_a_disk():
        torch.tensor(Greedy())
    assert isinstance(caught.value.__cause__, ValueError)


def test_an_error_that_follows_a_handled_refusal_is_left_as_it_is():
    with pytest.raises(KeyError), without_a_disk():
        try:
            torch.ones(1 << 30)
        except ebbtide.BudgetError:
            raise KeyError from None


def test_a_warning_that_is_an_error_does_not_hide_a_refusal():
    with warnings.catch_warnings(), pytest.raises(ebbtide.BudgetError):
        warnings.simplefilter("error")
        with without_a_disk():
            ballast = np.ones(200 * MiB, np.uint8)
            torch.ones(len(ballast))
    assert ebbtide.Session.get_active() is None


@pytest.fixture
def default_ctrl_c():
    before = signal.signal(signal.SIGINT, signal.default_int_handler)
    yield
    signal.signal(signal.SIGINT, before)


@pytest.mark.usefixtures("default_ctrl_c")
def test_ctrl_c_ends_a_wait_for_the_disk_before_the_transfer_does():
    options = {"disk_bandwidth": "1MB/s", "recompute": False, "must_evict": False}
    with pytest.raises(KeyboardInterrupt), tight_session(**options) as session:
        tensor = pattern(32)
        threading.Timer(0.3, _thread.interrupt_main).start()
        pattern(32)
    assert session.stats().swapped_out_bytes == 0
    assert_bit_identical(tensor, pattern(32))


def test_ctrl_c_keeps_its_exit_status_when_a_trace_is_written(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    write("import torch; torch.ones(1 << 20).sin(); raise KeyboardInterrupt")
    result = call(*EBBTIDE, "run", "--trace", "step.json", "--report", "step.html", "train.py")
    assert result.returncode == -signal.SIGINT, result.stderr
    assert (tmp_path / "step.json").exists()
