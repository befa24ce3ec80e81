"""Running out of memory where no plan foresaw it."""

import contextlib

import pytest
import rig
import torch
from networks import convolutional, mlp, rows, trainer, transformer
from rig import DEVICE, ROOM, UNIT, check_against_stock, pattern, sim, simulated, tight_session
from support import MiB, assert_bit_identical

import ebbtide


@rig.hollow
def test_a_large_block_is_found_among_fragments():
    def program():
        pieces = [torch.full([UNIT // 32], float(i), device=DEVICE) for i in range(40)]
        del pieces[::2]
        large = torch.ones(UNIT, device=DEVICE)
        return large.sum(), [piece[::1000].clone() for piece in pieces]

    assert check_against_stock(program).rescues > 0


@rig.hollow
def test_blocks_are_moved_aside_in_later_steps_and_keep_their_values():
    def program():
        sums = []
        for _ in range(4):
            pieces = [torch.rand(UNIT // 4 + UNIT // 16, device=DEVICE) for _ in range(10)]
            del pieces[::2]
            sums.append(torch.rand(5 * UNIT // 4, device=DEVICE)[::100_000].clone())
            sums += [piece[::100_000].clone() for piece in pieces]
            del pieces
            if session := ebbtide.Session.get_active():
                session.step()
        return sums

    stats = check_against_stock(program, 15 * UNIT, must_evict=False)
    assert stats.last_step.compacted_bytes > 0
    assert stats.last_step.swapped_out_bytes == 0


@rig.hollow
@simulated
def test_scattered_weights_are_gathered_on_the_device_and_do_not_visit_the_host():
    def program():
        # Each has a segment of its own, and the free room holds only part of them at a time.
        weights = [torch.rand(3 * MiB, device=DEVICE) for _ in range(100)]
        sums = []
        for _ in range(3):
            for size in (300 * MiB, 350 * MiB, 400 * MiB):  # Together they meet the cap.
                sums.append(torch.rand(size // 4, device=DEVICE)[::10_000_000].clone())
            sums += [weight.add_(1)[::1_000_000].clone() for weight in weights]
            if session := ebbtide.Session.get_active():
                session.step()
        if session:
            large = [each for each in torch.cuda.memory_snapshot() if each["total_size"] > 2 * MiB]
            assert 2 < len(large) <= 16
        return sums

    stats = check_against_stock(program, 2048 * MiB, must_evict=False)
    assert stats.compacted_bytes >= 1200 * MiB
    assert stats.swapped_out_bytes == 0


@contextlib.contextmanager
def cached_blocks_taken():
    """Meanwhile, a large tensor needs a new segment."""
    sizes = [
        block["size"]
        for segment in torch.cuda.memory_snapshot()
        for block in segment["blocks"]
        if segment["segment_type"] == "large" and block["state"] == "inactive"
    ]
    taken = [torch.cuda.caching_allocator_alloc(size) for size in sorted(sizes) if size > MiB]
    yield
    for address in taken:
        torch.cuda.caching_allocator_delete(address)


@rig.hollow
@simulated
def test_a_large_tensor_gives_way_to_small_ones_beside_the_merged_segment():
    def program():
        session = ebbtide.Session.get_active()
        for size in (700 * MiB, 800 * MiB, 900 * MiB):  # Together they meet the cap.
            torch.ones(size // 4, device=DEVICE)
        if session:
            session.step()
        idle = torch.rand(4 * MiB, device=DEVICE)
        with cached_blocks_taken():
            storage = torch.UntypedStorage(16 * MiB, device=DEVICE)
        beside = idle.new_empty(0).set_(storage).uniform_()
        del storage
        small = [torch.rand(MiB // 4, device=DEVICE) for _ in range(12)]
        return [tensor[::10_000].clone() for tensor in (idle, beside, *small)]

    stats = check_against_stock(program, 2048 * MiB, must_evict=False)
    assert stats.compacted_bytes == 16 * MiB
    assert stats.swapped_out_bytes == 0


def small_reserved():
    return torch.cuda.memory_stats()["reserved_bytes.small_pool.current"]


@rig.hollow
@simulated
def test_small_blocks_get_back_the_room_that_a_large_one_took_while_they_were_gone():
    def program():
        session = ebbtide.Session.get_active()
        small = [torch.rand(MiB // 4, device=DEVICE) for _ in range(48)]
        for size in (700 * MiB, 800 * MiB, 900 * MiB):  # Together they meet the cap.
            torch.ones(size // 4, device=DEVICE)
        if session:
            session.step()
        idle = torch.rand(4 * MiB, device=DEVICE)
        needed = small_reserved()
        del small
        with cached_blocks_taken():
            storage = torch.UntypedStorage(40 * MiB, device=DEVICE)
        beside = idle.new_empty(0).set_(storage).uniform_()
        del storage
        if session:
            assert small_reserved() < needed - 40 * MiB
            session.step()
        idle.add_(1)
        assert small_reserved() >= needed
        return [tensor[::10_000].clone() for tensor in (idle, beside)]

    stats = check_against_stock(program, 2048 * MiB, must_evict=False)
    assert stats.compacted_bytes == 40 * MiB


@rig.hollow
@simulated
@pytest.mark.parametrize("when", range(3))
def test_another_process_takes_memory_that_the_budget_counted_on(when):
    def program(intrude):
        model = mlp(12)
        optimizer = torch.optim.SGD(model.parameters())
        for step in range(4):
            optimizer.zero_grad()
            hidden = model[:3](rows(8 if step < when else 2048))
            if intrude and step == when:
                assert sim.take_memory(12 * UNIT) == 12 * UNIT
            model[3:](hidden).square().mean().backward()
            optimizer.step()
        return model.state_dict()

    expected = rig.run(lambda: program(False))
    capacity = rig.reserved_at_rest() + 22 * UNIT
    rig.configure(capacity=capacity)
    with contextlib.closing(ebbtide.Session(capacity)) as session, session:
        assert_bit_identical(rig.run(lambda: program(True)), expected)
    assert session.stats().rescues > 0


@rig.hollow
@simulated
def test_a_failure_at_any_allocation_is_survived_or_reported():
    def program():
        model = mlp(2)
        model(rows()).square().mean().backward()
        return [parameter.grad for parameter in model.parameters()]

    expected = rig.run(program)
    for nth in range(1, 12):
        with tight_session(3 * UNIT, must_evict=False):
            sim.fail_malloc(nth)
            assert_bit_identical(rig.run(program), expected)
            sim.fail_malloc(0)


@rig.hollow
@simulated
@pytest.mark.parametrize("count", [1, 1000])
def test_a_failed_copy_is_survived_or_reported_and_loses_nothing(count):
    def tensors():
        return [torch.rand(UNIT // 8, device=DEVICE) for _ in range(16)]

    def change(each):
        """An operator that fails must not have changed its argument, so it can be run again."""
        try:
            each.mul_(2)
        except RuntimeError as error:
            assert "CUDA error" in str(error)
            failures.append(error.args)
            sim.fail_copy(0)
            each.mul_(2)

    expected, failures = rig.run(lambda: [each.mul_(2).mul_(2) for each in tensors()])[0], []
    for nth in range(1, 20, 2):
        with tight_session(4 * UNIT, recompute=False):
            torch.manual_seed(0)
            held = tensors()
            sim.fail_copy(nth, count)
            for each in held * 2:
                change(each)
            sim.fail_copy(0)
            assert_bit_identical(rig.on_cpu(held), expected)
            del held, each
    assert failures or count == 1


@rig.hollow
@simulated
def test_a_convolution_never_runs_without_its_workspace():
    expected = rig.run(trainer(lambda: convolutional(6), 2))
    passed = 0
    for eighths in range(12, 36, 2):
        rig.configure()
        with contextlib.suppress(ebbtide.BudgetError), tight_session(eighths * UNIT // 8):
            assert_bit_identical(rig.run(trainer(lambda: convolutional(6), 2)), expected)
            assert sim.counters().workspace_failures == 0
            passed += 1
    assert passed >= 6


def test_a_refusal_names_the_operator_and_a_budget_that_works_and_loses_nothing():
    values = pattern(2.5)
    with tight_session(must_evict=False) as session:
        x, y = values.to(DEVICE), values.to(DEVICE)
        with pytest.raises(ebbtide.BudgetError, match=r"device budget.*aten::add") as caught:
            torch.add(x, y, out=torch.empty_like(x))
        assert isinstance(caught.value, torch.OutOfMemoryError)
        assert_bit_identical([x.cpu(), y.cpu()], [values, values])
        budget = session.stats().budget_bytes
    del x, y
    assert caught.value.needed_bytes > budget
    with tight_session(caught.value.needed_bytes - budget + ROOM, must_evict=False):
        assert_bit_identical((values.to(DEVICE) + values.to(DEVICE)).cpu(), values + values)


def test_full_lower_tiers_are_named_and_the_session_stays_usable():
    with tight_session(host_budget=2 * UNIT, disk_budget=2 * UNIT):
        held = []
        with pytest.raises(ebbtide.BudgetError, match="host or disk budget"):
            for seed in range(40):
                held.append(pattern(seed=seed).to(DEVICE))
        del held[-4:]
        for seed, tensor in enumerate(held):
            assert_bit_identical(tensor.cpu(), pattern(seed=seed))


@rig.hollow
def test_an_exception_in_mid_step_leaves_the_next_steps_right():
    def program():
        model, batch = transformer(4)
        model.to(DEVICE)

        def interrupt(*_):
            raise KeyboardInterrupt

        for register in ("register_forward_hook", "register_full_backward_hook"):
            with (
                getattr(model.llama.model.layers[2], register)(interrupt),
                pytest.raises(KeyboardInterrupt),
            ):
                model(batch.to(DEVICE)).backward()
        return trainer(lambda: (model, batch))()

    check_against_stock(program)
