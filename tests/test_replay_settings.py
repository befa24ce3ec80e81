"""A replay has the forward pass's settings, and no other thread sees them."""

import contextlib
import threading

import pytest
import torch
from support import MiB, check_recomputed, run_python


@contextlib.contextmanager
def default_dtype(dtype):
    before = torch.get_default_dtype()
    torch.set_default_dtype(dtype)
    try:
        yield
    finally:
        torch.set_default_dtype(before)


def without_onednn():
    return torch.backends.mkldnn.flags(enabled=False, allow_tf32=None, fp32_precision=None)


SETTINGS = {
    "dtype": (lambda: default_dtype(torch.float64), lambda: (torch.arange(9) / 2).dtype),
    "dtype, large": (lambda: default_dtype(torch.float64), lambda: torch.ones(40_000).dtype),
    "onednn": (without_onednn, lambda: torch.backends.mkldnn.enabled),
}


@pytest.mark.parametrize("setting", SETTINGS)
def test_another_thread_never_sees_the_forward_passes_setting(setting):
    changed, observe = SETTINGS[setting]

    def program():
        x, steps, seen = torch.randn(256, 1024, requires_grad=True), torch.arange(1 << 18), set()
        with changed():
            loss = sum((x * (steps / 7).float().view_as(x)).sin().sum() for _ in range(40))
        done = threading.Event()

        def watch():
            while not done.wait(0.0002):
                seen.add(observe())

        (thread := threading.Thread(target=watch)).start()
        try:
            loss.backward()
        finally:
            done.set()
            thread.join()
        return x.grad, seen | {observe()}

    check_recomputed(program, 32 * MiB)


def test_a_replay_on_another_thread_has_each_workers_floating_point_mode():
    """OpenMP's workers keep the mode that they were born with."""
    script = """
        import threading, torch, support
        from support import array_at, unannounced_address
        from test_dropped_access import push_out

        torch.set_num_threads(2)
        x = torch.nn.Parameter(torch.full((1 << 20,), 1e-39))
        weight = torch.ones(1, requires_grad=True)
        x * weight
        torch.set_flush_denormal(True)
        expected = (x * weight).detach().view(torch.int32)
        assert expected[0] == 0 != expected[-1]

        def read_elsewhere(read, tensor, flush):
            def work():
                torch.set_flush_denormal(flush)
                found.append(read(tensor).view("int32").tobytes())
                afterwards = torch.full((1 << 20,), 1e-20) * 1e-19
                found.append(afterwards.view(torch.int32).unique().tolist())
            found = []
            (thread := threading.Thread(target=work)).start()
            thread.join()
            assert found[0] == expected.numpy().tobytes()
            assert len(found[1]) == 1 and (found[1] == [0]) == flush

        with support.tight_session(64 << 20, disk_budget=0):
            for read in (torch.Tensor.numpy, lambda t: array_at(unannounced_address(t), t)):
                for flush in (False, True):
                    push_out(tensor := (x * weight).detach())
                    read_elsewhere(read, tensor, flush)
    """
    run_python(script)
