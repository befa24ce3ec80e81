"""One process trains on two GPUs. Each has the budget, and they share the host and the disk."""

import contextlib
import faulthandler
import functools
import inspect
import itertools
import os
import threading
from concurrent.futures import ThreadPoolExecutor

import pytest
import rig
import torch
from rig import DEVICES, ROOM, UNIT, pattern, sim, simulated
from spread_models import WAYS, Size, data_parallel, device_map_auto, split_by_hand, train_spread
from support import MiB, assert_bit_identical, evicted_bytes

import ebbtide

pytestmark = pytest.mark.skipif(len(DEVICES) < 2, reason="it takes two GPUs")
PAIR = DEVICES[:2]
SEEDS = int(os.environ.get("EBBTIDE_TEST_SEEDS", "1"))
TINY = Size(layers=6, width=32, rows=48)
# On each device, stock torch takes more than twice the budget for these.
SIZES = {
    split_by_hand: Size(layers=40, width=1024, rows=1024, dropout=0.1),
    device_map_auto: Size(layers=10, width=512, rows=2048, dropout=0.1),
    data_parallel: Size(layers=28, width=1024, rows=2048, dropout=0.1),
}


@pytest.fixture
def take_all_memory():
    """Another process takes what is free on a device, until the test ends."""
    yield lambda index: sim.take_memory(sim.profile.total, device=index)
    rig.configure()


def multiply_on_each():
    for device in PAIR:
        rig.warm_up(device)


def reserved_at_rest(warm_up):
    """The most on either device, with only the workspaces of the threads that `warm_up` uses."""
    warm_up()  # Each of autograd's threads keeps its last graph until the next.
    if rig.DEVICE.type == "cuda":
        torch._C._cuda_clearCublasWorkspaces()
    rig.reserved_at_rest()
    warm_up()
    return max(map(rig.reserved_at_rest, PAIR))


def peaks():
    return [torch.accelerator.max_memory_reserved(device) for device in PAIR]


@contextlib.contextmanager
def session_on_both(room=ROOM, *, warm_up=multiply_on_each, **options):
    """Also checks that each device's allocator saw the budget hold."""
    budget = reserved_at_rest(warm_up) + room
    session = ebbtide.Session(budget, device=list(map(str, PAIR)), **options)
    with contextlib.closing(session):
        with session:
            yield session
            assert max(peaks()) <= budget
        assert figures(session, "over_budget_bytes") == [0, 0]


def figures(session, name):
    return [getattr(session.stats().devices[device], name) for device in PAIR]


def evicted(session):
    return [evicted_bytes(session.stats().devices[device]) for device in PAIR]


def train(way):
    return train_spread(way, PAIR, SIZES[way], steps=3), torch.cuda.get_rng_state_all()


def warm_up_for(way):
    multiply_on_each()  # A replay may multiply on this thread, even where the model never does.
    train_spread(way, PAIR, TINY)


def check_training(way, expected, **options):
    with session_on_both(warm_up=functools.partial(warm_up_for, way), **options) as session:
        assert_bit_identical(train(way), expected)
    assert min(figures(session, "swapped_out_bytes")) > 0
    return session


def fill(device, count):
    """Tensors of half a unit, which cannot be recomputed."""
    return [pattern(seed=100 * device.index + seed).to(device) for seed in range(count)]


def assert_as_filled(tensors, device):
    for seed, tensor in enumerate(tensors):
        assert_bit_identical(tensor.cpu(), pattern(seed=100 * device.index + seed))


@rig.hollow
@pytest.mark.parametrize("way", WAYS)
def test_it_trains_identically_in_half_of_each_devices_memory(way):
    reserved_at_rest(multiply_on_each)
    expected = train(way)
    stock_peaks = peaks()
    session = check_training(way, expected)
    assert 2 * max(figures(session, "budget_bytes")) < min(stock_peaks)
    assert min(figures(session, "plans_built")) > 0


@simulated
@rig.hollow
@pytest.mark.parametrize("way", WAYS)
def test_it_trains_identically_under_seeded_schedules(way):
    expected = train(way)
    for seed in range(SEEDS):
        rig.configure(schedule="random", seed=seed)
        check_training(way, expected)
        assert sim.races() == [], f"seed {seed}"


def test_a_broadcast_lays_out_its_copies_as_stock_does():
    kinds = itertools.product([3, 300, 70_000, 0, 5, 900], [torch.float32, torch.bfloat16])
    tensors = [torch.randn(size).to(PAIR[0], dtype) for size, dtype in kinds]

    def layout(broadcast):
        copies = broadcast(tensors, [0, 1], 2000)[1]
        return [(c.cpu(), c.storage_offset(), c.untyped_storage().nbytes()) for c in copies]

    with session_on_both():
        stock = inspect.unwrap(torch._C._broadcast_coalesced)
        assert_bit_identical(layout(torch._C._broadcast_coalesced), layout(stock))


def test_what_a_broadcast_moved_can_be_evicted_while_its_thread_waits():
    def take_most_of_the_room(device):
        torch.ones(3 * UNIT, dtype=torch.uint8, device=device)

    with session_on_both(), ThreadPoolExecutor(1) as replica:
        copies = torch.nn.parallel.comm.broadcast_coalesced(fill(PAIR[0], 8), PAIR, buffer_size=1)
        list(replica.map(take_most_of_the_room, PAIR))
        for on_device in copies:
            assert_as_filled(on_device, PAIR[0])


@rig.hollow
def test_data_parallels_backward_pass_after_the_block_keeps_each_budget():
    model, batch = data_parallel(PAIR, SIZES[data_parallel])
    budget = reserved_at_rest(functools.partial(warm_up_for, data_parallel)) + ROOM
    with contextlib.closing(ebbtide.Session(budget, device=PAIR)) as session:
        with session:
            for device in PAIR:
                torch.accelerator.reset_peak_memory_stats(device)
            loss = model(batch)
        loss.backward()
        assert max(peaks()) <= budget
    assert min(evicted(session)) > 0


@pytest.mark.long
@pytest.mark.parametrize("way", WAYS)
def test_it_trains_identically_with_values_that_pass_through_the_disk(way):
    session = check_training(way, train(way), host_budget=4 * UNIT)
    assert min(figures(session, "written_bytes")) > 0


@rig.hollow
def test_the_session_describes_its_first_device_and_has_figures_for_each():
    second, first = PAIR
    budget = reserved_at_rest(multiply_on_each) + ROOM
    with contextlib.closing(ebbtide.Session(budget, device=[first, second])) as session, session:
        held = fill(second, 20)
        stats = session.stats()
        del held
    assert (session.device, stats.device) == (first, str(first))
    assert list(stats.devices) == [str(first), str(second)]
    assert [each.device for each in stats.devices.values()] == [str(first), str(second)]
    assert [each.budget_bytes for each in stats.devices.values()] == [budget, budget]
    assert evicted_bytes(stats) == evicted_bytes(stats.devices[first]) == 0
    assert evicted_bytes(stats.devices[second]) > 0


@simulated
def test_the_host_limit_holds_over_both_devices_and_the_rest_goes_to_disk():
    limit = 10 * UNIT  # All that one device is given, but less than the two must swap.
    pinned = sim.counters().pinned_bytes + 4096  # torch pins a little to read scalars
    with session_on_both(4 * UNIT, host_budget=limit) as session:
        held = {device: fill(device, 20) for device in PAIR}
        for device, tensors in held.items():
            assert_as_filled(tensors, device)
    assert sim.counters().peak_pinned_bytes <= pinned + limit
    assert min(figures(session, "host_written_bytes")) > 0
    assert sum(figures(session, "written_bytes")) > 0


def test_tensors_left_in_one_sessions_host_store_load_under_another_session():
    budget = reserved_at_rest(multiply_on_each) + 4 * UNIT
    with session_on_both(4 * UNIT, host_budget=2 * UNIT) as first:
        held = {device: fill(device, 12) for device in PAIR}
        first._close(room=0)
    second = ebbtide.Session(budget, device=PAIR[0])
    with contextlib.closing(second), second, ThreadPoolExecutor(2) as pool:
        list(pool.map(assert_as_filled, held.values(), PAIR))
    assert second.stats().swapped_in_bytes > 0


def test_the_disk_limit_holds_over_both_devices():
    with session_on_both(4 * UNIT, host_budget=UNIT, disk_budget=10 * UNIT):
        held = fill(PAIR[0], 20)
        with pytest.raises(ebbtide.BudgetError, match="disk"):
            fill(PAIR[1], 20)
        assert_as_filled(held, PAIR[0])


@rig.hollow
def test_two_threads_copy_between_the_devices_in_opposite_directions(capfd):
    def program():
        together = threading.Barrier(2, timeout=60)

        def shuttle(here, there):
            sources = [torch.full([UNIT // 8], float(value), device=here) for value in range(16)]
            together.wait()
            for _ in range(4):
                copies = [source.to(there).add_(1) for source in sources]
                for source, copy in zip(sources, copies, strict=True):
                    source.copy_(copy)
            return [source.sum().cpu() for source in sources]

        with ThreadPoolExecutor(2) as pool:
            return list(pool.map(shuttle, PAIR, reversed(PAIR)))

    expected = program()
    # A deadlock may hold the GIL, so only this timer can show the threads and end the process.
    with capfd.disabled(), contextlib.ExitStack() as stack:
        faulthandler.dump_traceback_later(120, exit=True)
        stack.callback(faulthandler.cancel_dump_traceback_later)
        with session_on_both(recompute=False) as session:
            assert_bit_identical(program(), expected)
    assert min(figures(session, "swapped_in_bytes")) > 0


@simulated
@rig.hollow
def test_an_unmanaged_devices_lack_of_memory_is_torchs_error_and_evicts_nothing(take_all_memory):
    with session_on_both() as session:
        held = [fill(device, 4) for device in PAIR]
        take_all_memory(2)
        for tensors in held:
            with pytest.raises(torch.OutOfMemoryError, match="GPU 2") as caught:
                tensors[0].to(DEVICES[2])
            assert not isinstance(caught.value, ebbtide.BudgetError)
    assert evicted(session) == figures(session, "rescues") == [0, 0]


@simulated
@rig.hollow
@pytest.mark.parametrize(("short", "other"), [(0, 1), (1, 0)])
def test_a_copy_to_a_full_device_evicts_on_that_device_alone(take_all_memory, short, other):
    with session_on_both(12 * UNIT) as session:
        held = [fill(device, 8) for device in PAIR]
        source = pattern(units=1).to(other)
        take_all_memory(short)
        assert source.to(short).sum().item() == source.sum().item()
        del held
    assert figures(session, "rescues")[short] > 0
    assert evicted(session)[other] == figures(session, "rescues")[other] == 0


@rig.hollow
@pytest.mark.parametrize(("short", "other"), [(0, 1), (1, 0)])
def test_a_budget_error_names_the_device_that_is_short(short, other):
    with session_on_both() as session:
        held = fill(PAIR[other], 4)
        source = torch.ones(2 * UNIT, dtype=torch.uint8, device=other)
        evicted_before = evicted(session)[other]
        with pytest.raises(ebbtide.BudgetError, match=str(PAIR[short])) as caught:
            source.to(PAIR[short], torch.float64)
        assert str(PAIR[other]) not in str(caught.value)
        del held, caught
    assert evicted(session)[other] == evicted_before


TWO_STAGES = """
import torch
from torch import nn

torch.manual_seed(0)
stages = [
    nn.Sequential(*(nn.Sequential(nn.Linear(512, 512), nn.Tanh()) for _ in range(32))).to(index)
    for index in (0, 1)
]
optimizer = torch.optim.AdamW(nn.ModuleList(stages).parameters())
for _ in range(3):
    optimizer.zero_grad()
    hidden = stages[0](torch.randn(8192, 512, device=0))
    loss = stages[1](hidden.to(1)).square().mean()
    loss.backward()
    optimizer.step()
print(loss.item(), *(torch.accelerator.max_memory_reserved(index) for index in (0, 1)))
"""


def test_the_command_gives_the_budget_to_each_device_that_the_program_uses(tmp_path):
    (tmp_path / "train.py").write_text(TWO_STAGES)
    budget = 256 * MiB
    stock, ours = (
        rig.run_command(*command, "train.py", cwd=tmp_path, devices=3, hollow=True)
        for command in ([], ["-m", "ebbtide", "run", f"--budget={budget}"])
    )
    (expected, *stock_peaks), (actual, *our_peaks) = stock.stdout.split(), ours.stdout.split()
    assert actual == expected
    assert max(map(int, our_peaks)) <= budget < min(map(int, stock_peaks)) / 2
    assert [f"cuda:{index}" in ours.stderr for index in range(3)] == [True, True, False]
    assert "not managed" not in ours.stderr
