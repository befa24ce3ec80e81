"""Which device gets the budget of `ebbtide run`, and what is said of the others."""

import contextlib
import copy
import io
import json
import threading
import warnings

import pytest
import rig
import torch
from rig import DEVICE, ROOM, UNIT
from support import MiB, assert_bit_identical, budget_with_room, evicted_bytes, status_bytes
from torch import nn
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils.checkpoint import checkpoint

import ebbtide
from ebbtide._session.following import FollowingSession
from ebbtide._system.options import Options

pytestmark = pytest.mark.filterwarnings("error::RuntimeWarning")

NOTHING = "no memory was managed"


@contextlib.contextmanager
def following(budget=None, device=None):
    """The session of `ebbtide run`, as if the process had just started."""
    at_rest = rig.reserved_at_rest()
    with open("/proc/self/clear_refs", "w") as peak:
        peak.write("5")
    session = FollowingSession(
        Options({"device": device, "budget": budget or at_rest + ROOM}), whole_run=True
    )
    with contextlib.closing(session), session:
        yield session


def build():
    return nn.Sequential(*(nn.Sequential(nn.Linear(128, 128), nn.Tanh()) for _ in range(2)))


def deep(x, layers=40):
    for _ in range(layers):
        x = x.sin()
    return x.sum()


def gradient(device, layers=40):
    """Saves 4 MiB a layer."""
    x = rig.pattern(0.25).to(device).requires_grad_()
    deep(x, layers).backward()
    return x.grad.cpu()


def test_a_model_that_is_built_on_the_cpu_and_moved_puts_the_budget_on_the_accelerator():
    def program():
        model = copy.deepcopy(build())
        nn.utils.parametrizations.weight_norm(model[0][0])
        with torch.no_grad():
            model(torch.ones(1024, 128))
        scaled = model[1][0].weight * 2
        shifted = scaled + 1
        model.register_buffer("start", (shifted - 3).detach())
        model.to(DEVICE)
        deep(model(torch.ones(8192, 128, device=DEVICE))).backward()
        return [each.grad for each in model.parameters()]

    expected = rig.run(program)
    # The budget is far too small for RAM, where it would be refused.
    with following() as session:
        assert_bit_identical(rig.run(program), expected)
        assert torch.accelerator.max_memory_reserved() <= session.stats().budget_bytes
    assert session.device == DEVICE
    assert evicted_bytes(session.stats()) > 0
    assert "RAM" not in session._summary()


def test_small_and_imaginary_tensors_decide_nothing():
    with following() as session:
        (torch.ones(8, device=DEVICE, requires_grad=True) * 2).sum().backward()
        deep(torch.ones(UNIT, device="meta", requires_grad=True), 3)
        with torch._subclasses.FakeTensorMode():
            deep(torch.ones(UNIT, device=DEVICE, requires_grad=True), 3)
        session.step()
    assert NOTHING in session._summary()
    assert session.stats().peak_bytes == 0


def on_a_thread():
    thread = threading.Thread(target=lambda: torch.ones(MiB, device=DEVICE))
    thread.start()
    thread.join()


def by_loading():
    torch.save(torch.ones(MiB), file := io.BytesIO())
    torch.load(io.BytesIO(file.getvalue()), map_location=DEVICE)


def under_modes():
    class Recorder(TorchDispatchMode):
        def __torch_dispatch__(self, function, types, args=(), kwargs=None):
            seen.append(function)
            return function(*args, **kwargs or {})

    seen = []
    with torch.inference_mode(), torch.device(DEVICE), Recorder():
        torch.empty(MiB)
    assert seen == [torch.ops.aten.empty.memory_format]


def between_compiled_graphs():
    def frames_compiled():
        torch._dynamo.reset()
        torch._dynamo.utils.counters.clear()
        torch.compile(lambda: eager(), backend="eager")()
        return torch._dynamo.utils.counters["frames"]["total"]

    eager = torch.compiler.disable(lambda: torch.ones(MiB, device=DEVICE), recursive=False)
    # Only the first run opens the engine, whose frames the compiler must not take for the model's.
    assert frames_compiled() == frames_compiled()


FIRST_TENSORS = {
    "arange": lambda: torch.arange(MiB, device=DEVICE),
    "broadcast": lambda: torch.ones(512, 1, device=DEVICE) * torch.ones(512, device=DEVICE),
    "no index": lambda: torch.ones(MiB).to(DEVICE.type),
    "from meta": lambda: nn.Linear(512, 512, device="meta").to_empty(device=DEVICE),
    "swapped": lambda: ebbtide.empty_with_swapped_memory(MiB),
    "thread": on_a_thread,
    "load": by_loading,
    "modes": under_modes,
    "compiled": between_compiled_graphs,
}


@pytest.mark.parametrize("make", FIRST_TENSORS.values(), ids=FIRST_TENSORS)
def test_any_first_large_tensor_brings_the_budget(make):
    with following() as session:
        make()
        assert session.device == DEVICE
        assert ebbtide.Session.get_active() is session


@pytest.mark.parametrize(
    "make",
    [
        lambda size: torch.empty(size, device=DEVICE).zero_(),
        lambda size: torch.ones(1).expand(size).to(DEVICE),
        lambda size: torch.ones(1, device=DEVICE).new_ones(size),
    ],
)
def test_a_first_tensor_that_is_too_large_is_refused(make):
    with following() as session:
        with pytest.raises(ebbtide.BudgetError):
            make(ROOM // 2)
        assert torch.accelerator.max_memory_reserved() <= session.stats().budget_bytes


def test_a_first_tensor_whose_size_shows_late_is_refused_then():
    with following(), pytest.raises(ebbtide.BudgetError) as refusal:
        torch.arange(ROOM // 2, dtype=torch.int32, device=DEVICE)
    assert refusal.value.needed_bytes > 2 * ROOM


def test_a_peak_from_before_the_budget_went_to_ram_is_reported():
    budget = budget_with_room(32 * MiB)
    with following(budget) as session:
        torch.ones(128 * MiB, dtype=torch.uint8)
        gradient("cpu", 3)
        with pytest.warns(RuntimeWarning, match="over its budget.*--device cpu"):
            session.step()
    assert session.stats().over_budget_bytes == status_bytes("VmHWM") - budget > 0


def plainly(x):
    deep(x.requires_grad_()).backward()
    return x.grad


def in_checkpoints(x):
    y = x.requires_grad_()
    for _ in range(40):
        y = checkpoint(torch.sin, y, use_reentrant=True)
    y.sum().backward()
    return x.grad


@pytest.mark.parametrize("train", [plainly, in_checkpoints, torch.func.grad(deep)])
def test_training_on_the_cpu_puts_the_budget_on_ram(train):
    expected = train(rig.pattern(0.25))
    budget = budget_with_room(64 * MiB)
    with following(budget) as session:
        actual = train(rig.pattern(0.25))
        assert status_bytes("VmHWM") <= budget
    assert_bit_identical(actual, expected)
    assert session.stats().device == "cpu"
    assert evicted_bytes(session.stats()) > 0
    assert "the budget was on RAM" in session._summary()


def test_the_budget_leaves_ram_for_the_accelerator():
    def program():
        x = rig.pattern(0.25).requires_grad_()
        loss = deep(x)
        on_device = gradient(DEVICE, 2)
        loss.backward()  # Its tensors were away when the budget left.
        return x.grad, on_device

    expected = program()
    budget = budget_with_room(64 * MiB)
    with pytest.warns(RuntimeWarning, match="trains on cpu"), following(budget) as session:
        assert_bit_identical(program(), expected)
        with pytest.raises(ebbtide.BudgetError, match="device budget"):
            torch.ones(budget, device=DEVICE)
    assert session.device == DEVICE
    assert evicted_bytes(session._stats_in_ram) > 0
    assert f"before {DEVICE} was used, the budget was on RAM" in session._summary()


def test_a_budget_that_ram_cannot_meet_is_refused_each_time_and_names_the_flag():
    expected = gradient(DEVICE)
    with following() as session:
        for _ in range(2):
            with pytest.raises(ebbtide.BudgetError, match=f"(?s)RAM.*--device {DEVICE.type}"):
                gradient("cpu")
        assert_bit_identical(gradient(DEVICE), expected)
    assert evicted_bytes(session.stats()) > 0


def test_the_accelerators_type_keeps_the_budget_from_ram():
    with following(device=DEVICE.type) as session:
        gradient("cpu", 3)
        with pytest.warns(RuntimeWarning, match="trains on cpu.*waits for another device"):
            session.step()
        assert NOTHING in session._summary()
        gradient(DEVICE)
    assert evicted_bytes(session.stats()) > 0


@pytest.mark.parametrize(("managed", "used"), [(None, "cpu"), ("cpu", DEVICE)])
def test_training_on_another_device_is_one_warning_at_the_steps_end(managed, used):
    model = build().to(used)
    optimizer = torch.optim.SGD(model.parameters())
    with contextlib.closing(ebbtide.Session(device=managed)) as session, session:
        model(torch.ones(256, 128, device=used)).sum().backward()
        with pytest.warns(RuntimeWarning, match=f"trains on {used}.*--device {used}"):
            optimizer.step()
        model(torch.ones(256, 128, device=used)).sum().backward()
        optimizer.step()


def test_offloading_to_the_cpu_is_not_training_there():
    with warnings.catch_warnings(record=True) as caught, following() as session:
        with torch.autograd.graph.save_on_cpu(pin_memory=True):
            gradient(DEVICE, 3).square().sum()
        session.step()
    assert not caught


SECOND_GPU = """
import os
import torch

if "EBBTIDE_EMULATOR" in os.environ:
    import simulator
    started, contexts = simulator.cuda().driver_started, simulator.cuda().contexts
else:
    started, contexts = torch.cuda.is_initialized, lambda: [1]

def train(device, layers, steps):
    weight = torch.full([1 << 20], 0.5, device=device, requires_grad=True)
    optimizer = torch.optim.SGD([weight], lr=0.1)
    for _ in range(steps):
        y = weight
        for _ in range(layers):
            y = y.sin()
        y.sum().backward()
        optimizer.step()
    return weight.detach().cpu().sum().item()

torch.nn.Linear(512, 512)
assert not started()
os.environ["CUDA_VISIBLE_DEVICES"] = "1,2"
os.environ["PYTORCH_ALLOC_CONF"] = "expandable_segments:True"
if os.fork() == 0:
    os._exit(torch.ones(1 << 20, device="cuda")[:3].sum().int().item())
assert os.waitstatus_to_exitcode(os.wait()[1]) == 3

torch.cuda.set_device(1)
print(train("cuda", 48, 2), torch.cuda.max_memory_reserved(1) >> 20)
assert torch.cuda.device_count() == 2 and contexts() == [1]
assert all(segment["is_expandable"] for segment in torch.cuda.memory_snapshot())
train("cuda:0", 1, 1)
"""

three_gpus = pytest.mark.skipif(
    rig.HARDWARE and torch.cuda.device_count() < 3, reason="it takes three GPUs"
)


@three_gpus
def test_a_script_chooses_its_gpu_and_allocator_after_it_imports_torch(tmp_path):
    (tmp_path / "train.py").write_text(SECOND_GPU)
    run = ["-m", "ebbtide", "run", "--budget=128MiB", "--trace=step.json"]
    stock, ours = (
        rig.run_command(*each, "train.py", cwd=tmp_path, devices=3) for each in ([], run)
    )
    (expected, stock_peak), (actual, peak) = stock.stdout.split(), ours.stdout.split()
    assert actual == expected
    assert int(peak) <= 128 < int(stock_peak)
    assert "cuda:1 and cuda:0 hold" in ours.stderr
    assert "not managed" not in ours.stderr
    assert json.loads((tmp_path / "step.json").read_text())["device"] == "cuda:1"


@three_gpus
def test_verify_follows_the_script_too(tmp_path):
    (tmp_path / "train.py").write_text(SECOND_GPU)
    verify = ["-m", "ebbtide", "verify", "--steps=1", "train.py"]
    assert "Identical" in rig.run_command(*verify, cwd=tmp_path, devices=3).stdout


@three_gpus
def test_the_accelerators_type_means_the_local_ranks_device(tmp_path):
    (tmp_path / "train.py").write_text(
        "import torch\nfor index in (0, 2, 1):\n    torch.ones(1 << 20, device=index)"
    )
    run = ["-m", "ebbtide", "run", "--device=cuda", "train.py"]
    result = rig.run_command(*run, cwd=tmp_path, devices=3, variables={"LOCAL_RANK": "2"})
    assert "cuda:2 holds" in result.stderr


def test_a_program_that_uses_no_device_is_told_so_and_leaves_no_trace(tmp_path):
    (tmp_path / "infer.py").write_text("import torch\nprint(torch.ones(1 << 20).sum().item())")
    run = ["-m", "ebbtide", "run", "--budget=64MiB", "--report=step.html", "infer.py"]
    result = rig.run_command(*run, cwd=tmp_path)
    assert result.stdout == f"{float(1 << 20)}\n"
    for phrase in ("no trace to save", NOTHING, "--device cpu"):
        assert phrase in result.stderr
    assert "Traceback" not in result.stderr
    assert not (tmp_path / "step.html").exists()
