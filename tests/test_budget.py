"""The budget is the kernel's peak: a run fits, or is refused with a budget that would do."""

import contextlib
import copy
import pickle
import subprocess
import sys

import numpy as np
import pytest
import torch
from models import digest, train_family
from support import (
    ROOM,
    MiB,
    assert_bit_identical,
    budget_with_room,
    is_swapped,
    pattern,
    python_environment,
    reset_kernel_peak,
    run_python,
    soon,
    squeeze,
    status_bytes,
    tight_session,
)

import ebbtide


def attempt(budget, program, **options):
    """The program's result or its BudgetError. Either way the budget must have held."""
    with contextlib.closing(ebbtide.Session(budget, **options)) as session, session:
        reset_kernel_peak()
        try:
            result = program()
        except ebbtide.BudgetError as error:
            result = error.with_traceback(None)
        assert status_bytes("VmHWM") <= budget
    return result


def test_over_eight_budgets_each_run_fits_or_is_refused():
    def program():
        return digest(train_family("convolutional", steps=2))

    expected = program()
    outcomes = [
        attempt(budget_with_room(room * MiB), program) for room in (3, 6, 12, 18, 26, 40, 70, 140)
    ]
    refused = [outcome for outcome in outcomes if isinstance(outcome, ebbtide.BudgetError)]
    assert 2 <= len(refused) <= 5
    assert outcomes[len(refused) :] == [expected] * (8 - len(refused))


def test_needed_bytes_counts_scratch_and_gets_past_the_operator():
    def program():
        images, weight = torch.ones(16, 64, 96, 96), torch.ones(64, 64, 3, 3)
        options = [1, 1], [1, 1], [1, 1], False, [0, 0], 1, [True, True, False]
        return torch.ops.aten.convolution_backward(images + 1, images, weight, None, *options)[1]

    expected = program()
    budget = budget_with_room(80 * MiB)
    error = attempt(budget, program)
    assert "aten::convolution_backward needs" in str(error)
    assert budget + 28 * MiB < error.needed_bytes < budget + 200 * MiB
    assert_bit_identical(attempt(error.needed_bytes, program), expected)


def test_a_refusal_explains_itself_and_loses_nothing():
    with tight_session():
        tensors = [pattern(20, seed) for seed in range(3)]
        with pytest.raises(torch.OutOfMemoryError) as caught:
            tensors[0].addcmul_(tensors[1], tensors[2])
        for seed in range(3):
            assert torch.equal(tensors[seed], pattern(20, seed))
    error = caught.value
    for phrase in ["RAM budget of", "aten::addcmul_ needs 60.00 MiB", "3 storages of 20.00 MiB"]:
        assert phrase in str(error)
    assert f"at least {error.needed_bytes // MiB} MiB" in str(error)
    assert pickle.loads(pickle.dumps(error)).needed_bytes == error.needed_bytes


def test_a_refused_batch_norm_leaves_its_statistics_alone():
    norm = torch.nn.BatchNorm1d(1024)
    budget = budget_with_room(ROOM)

    def program():
        return norm(pattern(32).view(-1, 1024)).shape

    error = attempt(budget, program)
    assert not norm.running_mean.any()
    assert attempt(error.needed_bytes, program) == (8192, 1024)


def test_storage_that_is_filled_after_it_is_adopted_is_made_room_for():
    # deepcopy takes untouched memory from torch's default allocator, whichever one is installed.
    with tight_session(200 * MiB):
        tensors = [pattern(64, seed) for seed in range(3)]
        assert all(torch.equal(copy.deepcopy(tensor), tensor) for tensor in tensors)


def test_a_refusal_in_backward_keeps_its_class():
    with tight_session(must_evict=False):
        loss = torch.ones(1, requires_grad=True).expand(64 * MiB)[torch.tensor([0])].sum()
        with pytest.raises(ebbtide.BudgetError):
            loss.backward()


@pytest.mark.parametrize(
    "allocate", [torch.empty, lambda size: torch.empty(1).untyped_storage().resize_(size)]
)
def test_an_absurd_allocation_is_refused_without_evicting(allocate):
    with tight_session(must_evict=False):
        tensor = pattern()
        with pytest.raises(ebbtide.BudgetError):
            allocate(1 << 42)
        assert not is_swapped(tensor)


def test_a_budget_below_the_process_itself_is_refused_on_entering():
    with pytest.raises(ebbtide.BudgetError, match="cannot be moved") as caught:
        ebbtide.Session("10MiB").__enter__()
    assert ebbtide.Session.get_active() is None
    assert attempt(caught.value.needed_bytes, lambda: pattern(1).sum()) > 0


def test_bytes_reported_freed_were_really_freed():
    tensors = [pattern(16, seed) for seed in range(12)]
    budget = budget_with_room(ROOM)
    before = status_bytes("VmRSS")
    with contextlib.closing(ebbtide.Session(budget)) as session, session:
        freed = before - status_bytes("VmRSS")
        assert session.stats().swapped_out_bytes >= 128 * MiB
        assert abs(session.stats().swapped_out_bytes - freed) < 8 * MiB
        assert session.stats().peak_bytes <= budget  # The peak before entering is not counted.
    assert_bit_identical(tensors, [pattern(16, seed) for seed in range(12)])


def test_tensors_make_way_for_memory_that_torch_does_not_allocate():
    with tight_session(128 * MiB) as session:
        tensors, arrays = [pattern(8, seed) for seed in range(15)], []
        budget = session.stats().budget_bytes
        for _ in range(50):
            arrays.append(np.ones(2 * MiB, np.uint8))
            soon(lambda: status_bytes("VmRSS") < budget - 18 * MiB)
        assert sum(map(is_swapped, tensors)) >= 8
        assert session.stats().resident_bytes < 64 * MiB


def test_a_large_operator_that_is_new_finds_room_for_a_librarys_buffers():
    with tight_session(256 * MiB) as session:
        tensors = [pattern(8, seed) for seed in range(40)]
        session.step()
        large = torch.empty(160 * MiB, dtype=torch.uint8).fill_(1)
        limit = 256 * MiB - 16 * MiB * min(torch.get_num_threads(), 2)
        assert session.stats().resident_bytes <= limit
        del tensors, large


def test_the_first_large_product_in_a_full_process_leaves_the_headroom_free():
    # Shaped like a language model's head. MKL keeps its buffers, so the process must be new.
    run_python(
        """
        import torch
        from support import MiB, pattern, status_bytes, tight_session

        torch.ones(512, 512) @ torch.ones(512, 512)
        with tight_session(400 * MiB) as session:
            left, right = torch.ones(1024, 768), torch.ones(50257, 768)
            tensors = [pattern(1, seed) for seed in range(250)]
            assert (left @ right.t())[-1, -1] == 768
            assert status_bytes("VmHWM") < session.stats().budget_bytes - 10 * MiB
        """
    )


def test_room_is_made_for_weights_that_are_mapped_from_a_file(tmp_path):
    torch.save(pattern(96), tmp_path / "weights.pt")
    with tight_session(128 * MiB):
        tensors = [pattern(8, seed) for seed in range(15)]
        weights = torch.load(tmp_path / "weights.pt", mmap=True)
        weights[torch.arange(10)]
        assert sum(map(is_swapped, tensors)) <= 1  # Picking a few elements needs no room.
        total = weights.sum()
        assert sum(map(is_swapped, tensors)) >= 10
    assert total == pattern(96).sum()


def test_an_overshoot_is_reported():
    budget = budget_with_room(ROOM)
    reset_kernel_peak()
    with contextlib.closing(ebbtide.Session(budget)) as session:
        with pytest.warns(RuntimeWarning, match="over its budget"), session:
            np.ones(200 * MiB, np.uint8)
        assert 100 * MiB < session.stats().over_budget_bytes < 200 * MiB


def test_what_is_left_alone_is_reported_by_reason():
    with tight_session() as session:
        foreign = torch.from_numpy(np.ones(MiB, np.float32))
        kept = ebbtide.keep(foreign * 2)
        squeeze()
        unmanaged = session.stats().unmanaged_bytes
        assert not is_swapped(kept)
    assert unmanaged["kept"] == 4 * MiB
    assert unmanaged["shared, mapped or foreign memory"] >= 4 * MiB


UNDER_A_LIMIT = """
import sys, torch, models
from torch.utils.checkpoint import checkpoint_sequential
from torch.utils.data import DataLoader, TensorDataset

torch.manual_seed(0)
data = TensorDataset(torch.randn(512, 1024))
model = models.Scored(models.mlp(1024, 4096, 8))  # 1 GiB with its training state
if "checkpoint" in sys.argv:
    model.score = lambda body, x: checkpoint_sequential(body, 4, x, use_reentrant=False).mean()
optimizer = torch.optim.AdamW(model.parameters())
for epoch in range(2):
    for batch, in DataLoader(data, 512, num_workers=1, multiprocessing_context="fork"):
        result = models.train(model, batch[:32].clone, 1, optimizer)
print(models.digest(result))
"""


@pytest.mark.long
def test_training_finishes_under_a_data_limit_that_kills_stock(tmp_path):
    (tmp_path / "train.py").write_text(UNDER_A_LIMIT)

    def run(limit_kib, *arguments):
        command = f'ulimit -d {limit_kib} && exec "$@"'
        return subprocess.run(
            ["sh", "-c", command, "sh", sys.executable, *arguments],
            cwd=tmp_path,
            env=python_environment(),
            capture_output=True,
            text=True,
            timeout=300,
        )

    probe = "import torch._dynamo; print(open('/proc/self/status').read().split('VmData:')[1])"
    limit = int(run("unlimited", "-c", probe).stdout.split()[0]) + (500 << 10)
    expected = run("unlimited", "train.py").stdout
    assert "allocate memory" in run(limit, "train.py").stderr
    assert "allocate memory" in run(limit, "train.py", "checkpoint").stderr
    managed = run(limit, "-m", "ebbtide", "run", "train.py")
    assert managed.returncode == 0, managed.stderr
    assert managed.stdout == expected != ""


def small_tensors(count):
    """Each is 48 KiB, which is too small to be managed."""
    state = torch.full((12 << 10,), 0.5, requires_grad=True)
    chain = [state]
    for _ in range(count):
        chain.append(chain[-1].tanh())
    return torch.autograd.grad(chain[-1].sum(), state)


def test_large_tensors_make_way_for_many_small_ones():
    with tight_session(128 * MiB) as session:
        tensors = [pattern(8, seed) for seed in range(15)]
        actual = small_tensors(2000)
        assert session.stats().swapped_out_bytes >= 64 * MiB
    assert_bit_identical(actual, small_tensors(2000))
    assert_bit_identical(tensors, [pattern(8, seed) for seed in range(15)])


def test_too_many_small_tensors_are_refused():
    budget = budget_with_room(ROOM)
    error = attempt(budget, lambda: small_tensors(4000))
    assert "Tensors under 64 KiB" in str(error)
    assert error.needed_bytes > budget + ROOM


def step_of_an_optimizer():
    weight = torch.nn.Parameter(pattern(20))
    weight.grad = torch.ones_like(weight)
    torch.optim.Adam([weight]).step()


@pytest.mark.parametrize(
    ("program", "has_batch"),
    [
        (lambda: torch.nn.Linear(8192, 4096), False),
        (lambda: torch.nn.Linear(2048, 4096).double(), False),
        (step_of_an_optimizer, False),
        (lambda: torch.nn.GELU()(pattern(32)), True),
        (torch.no_grad()(lambda: torch.nn.Linear(16, 1024)(pattern(1).view(-1, 16))), True),
    ],
    ids=["building", "converting", "optimizer", "training", "inference"],
)
def test_a_smaller_batch_is_advised_only_where_there_is_one(program, has_batch):
    torch.optim.Adam([torch.ones(1, requires_grad=True)]).step()  # Its imports take memory.
    # Or they would run in blocks, or on disk.
    error = attempt(budget_with_room(ROOM), program, recompute=False, disk_budget=100 * MiB)
    assert isinstance(error, ebbtide.BudgetError)
    assert ("smaller batch" in str(error)) == has_batch
