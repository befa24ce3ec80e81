"""A managed device that is not the machine's only one, or its first."""

from rig import run_python, simulated

pytestmark = simulated


def test_managing_the_second_device_starts_no_context_on_the_first():
    run_python(
        """
        import simulator, torch, ebbtide

        def gradient():
            torch.manual_seed(0)
            x = leaf = torch.rand(1 << 20, device="cuda:1", requires_grad=True)
            for _ in range(20):
                x = x.sin()
            x.sum().backward()
            return leaf.grad.cpu()

        expected = gradient()
        before = simulator.cuda().contexts()
        with torch.cuda.device(1):
            torch.cuda.empty_cache()
        session = ebbtide.Session("64MiB", device="cuda:1", host_budget="8MiB", recompute=False)
        with session:
            assert torch.equal(gradient(), expected)
        session.close()
        assert session.stats().written_bytes > 0
        del session
        assert simulator.cuda().contexts() == before == [1], (before, simulator.cuda().contexts())
        """,
        devices=2,
    )


def test_another_devices_lack_of_memory_is_its_own_error_and_evicts_nothing():
    run_python(
        """
        import pytest, torch, ebbtide

        torch.cuda.set_per_process_memory_fraction(0.0, 1)
        with ebbtide.Session("256MiB", device="cuda:0") as session:
            idle, x = torch.ones(2, 1 << 20, device="cuda:0"), torch.ones(1 << 20, device="cuda:0")
            with pytest.raises(torch.OutOfMemoryError, match="GPU 1") as caught:
                x.to("cuda:1")
            assert not isinstance(caught.value, ebbtide.BudgetError)
            assert session.stats().swapped_out_bytes == session.stats().dropped_bytes == 0
        """,
        devices=2,
    )
