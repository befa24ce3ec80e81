"""``enable`` and ``disable``, in a script and in a notebook, and the environment's defaults."""

import os
import sys
import textwrap

import pytest
from commands import EBBTIDE, call, child_environment, write
from support import run_python

from ebbtide._system.options import from_environment

TRAIN = """
def train(steps=2):
    torch.manual_seed(0)
    model = nn.Sequential(*[each for _ in range(24) for each in (nn.Linear(128, 128), nn.Tanh())])
    optimizer = torch.optim.SGD(model.parameters())
    for step in range(steps):
        (loss := model(torch.randn(16384, 128)).square().mean()).backward()
        optimizer.step()
        if steps > 2 and step == 0:
            print("training", flush=True)
    return loss.item()
"""


def test_a_script_enables_changes_and_disables_its_session():
    result = run_python(
        """
        import logging, ebbtide, pytest, torch

        ebbtide.disable()
        session = ebbtide.enable()
        assert (session.budget, ebbtide.Session.get_active()) == (3 << 30, session)
        logging.basicConfig(format="own %(name)s %(message)s")
        assert ebbtide.enable("2GiB", recompute=False) is session
        small = {"budget": "8MiB"}
        for wrong in (small, small | {"recompute": False}, {"device": "tpu"}):
            with pytest.raises((ebbtide.BudgetError, ValueError)):
                ebbtide.enable(**wrong)
            assert (session.budget, ebbtide.Session.get_active()) == (2 << 30, session)
        with pytest.raises(TypeError, match="spill_folder"):
            ebbtide.enable(spill_folder="x")
        held = [torch.full((1 << 26,), float(number)) for number in range(8)]
        assert session.stats().swapped_out_bytes > 0
        ebbtide.disable()
        ebbtide.disable()
        assert ebbtide.Session.get_active() is None
        assert [each[-1].item() for each in held] == list(range(8))
        del held
        assert ebbtide.enable("4GiB") is not session
        """,
        EBBTIDE_BUDGET="3GiB",
    )
    assert result.stderr.startswith("ebbtide: the budget on RAM (cpu) is 3.00 GiB (from EBBTIDE_")
    assert "own ebbtide ebbtide: the budget on RAM (cpu) is 4.00 GiB (from enable" in result.stderr
    assert (result.stderr.count("4.00 GiB (from"), result.stderr.count("summary")) == (1, 2)


@pytest.mark.long
@pytest.mark.parametrize("method", ["spawn", "forkserver"])
def test_a_child_that_imports_the_script_gets_a_session_only_if_it_is_no_worker(tmp_path, method):
    source = f"""
        import ebbtide, torch
        session = ebbtide.enable("2GiB")

        def is_managed(*_):
            torch.ones(1 << 20)
            print(ebbtide.Session.get_active() is session, flush=True)

        if __name__ == "__main__":
            options = dict(collate_fn=is_managed, num_workers=1, multiprocessing_context={method!r})
            list(torch.utils.data.DataLoader([0], **options))
            torch.multiprocessing.start_processes(is_managed, start_method={method!r})
    """
    write(source, tmp_path / "train.py")
    result = call(sys.executable, tmp_path / "train.py")
    assert (result.stdout, result.stderr.count("summary")) == ("False\nTrue\n", 2), result.stderr


def test_under_run_enable_keeps_the_commands_budget_unless_it_names_one(tmp_path):
    write(
        "import ebbtide\nprint(ebbtide.enable().budget >> 30, ebbtide.enable('3GiB').budget >> 30)",
        tmp_path / "train.py",
    )
    result = call(*EBBTIDE, "run", "--budget=2GiB", tmp_path / "train.py", EBBTIDE_BUDGET="wrong")
    assert (result.stdout, result.stderr.count("summary")) == ("2 3\n", 1)


@pytest.mark.parametrize(
    ("variable", "text", "values"),
    [
        ("BUDGET", '"6 gib"\r', {"budget": "6 gib"}),
        ("BUDGET", "MIN", {"budget": "MIN"}),
        ("BUDGET", " ", {}),
        ("DEVICE", "CUDA:1", {"device": "cuda:1"}),
        ("RECOMPUTE", "False", {"recompute": False}),
        ("DISK_BUDGET", "0", {"disk_budget": "0"}),
        ("MIN_SIZE", "1MiB", {"min_size": "1MiB"}),
        ("BUDGET", "6", "EBBTIDE_BUDGET: the size '6' has no unit"),
        ("RECOMPUTE", "maybe", "EBBTIDE_RECOMPUTE: 'maybe' is neither"),
    ],
)
def test_variables_are_read_as_people_write_them(monkeypatch, variable, text, values):
    monkeypatch.setenv(f"EBBTIDE_{variable}", text)
    if isinstance(values, str):
        with pytest.raises(ValueError, match=values):
            from_environment(but={})
    else:
        assert from_environment(but={}).values == values
    assert from_environment(but={variable.lower(): "given"}).values == {}


@pytest.fixture
def kernel(tmp_path):
    from jupyter_client.manager import KernelManager

    manager = KernelManager(transport="ipc", ip=str(tmp_path / "kernel"))
    manager.kernel_spec.argv[0] = sys.executable
    search_path = os.path.dirname(__file__)
    manager.start_kernel(
        env=child_environment(
            IPYTHONDIR=str(tmp_path), EBBTIDE_DISABLE="code_release", PYTHONPATH=search_path
        )
    )
    (client := manager.client()).start_channels()
    client.wait_for_ready(timeout=120)

    def run(cell):
        """Returns its error's name or its result. It is interrupted once it says "training"."""
        shown = {}

        def on_output(message):
            content = message["content"]
            shown.update(content.get("data", {}))
            if "training" in content.get("text", ""):
                manager.interrupt_kernel()

        reply = client.execute_interactive(
            textwrap.dedent(cell), output_hook=on_output, timeout=300
        )
        print(*reply["content"].get("traceback", ()), sep="\n")
        return reply["content"].get("ename", shown)

    yield run
    client.stop_channels()
    manager.shutdown_kernel(now=True)


def test_a_notebooks_cells_are_run_twice_and_interrupted(kernel):
    kernel(f"import ebbtide, torch\nfrom torch import nn\nfrom support import *\n{TRAIN}")
    expected = kernel("train()")

    assert kernel("session = ebbtide.enable('8MiB')") == "BudgetError"
    kernel("tight = budget_with_room(96 * MiB)")
    for _ in range(2):
        assert "on cpu, entered" in kernel("session = ebbtide.enable(tight); session")["text/plain"]
    kernel("reset_kernel_peak()")
    assert kernel("train(steps=1000)") == "KeyboardInterrupt"
    assert kernel("train()") == expected
    assert kernel("assert (peak := status_bytes('VmHWM')) <= tight, peak - tight") == {}
    assert kernel("assert evicted_bytes(session.stats()) > 0") == {}

    wide = "torch.ones(8192, 64) @ torch.ones(64, 4096);"
    assert kernel(wide) == "BudgetError"
    assert kernel(f"session.budget += 256 * MiB; {wide}") == {}
    table = kernel("session.stats()")
    assert "<tr><td>over budget</td><td>0 B</td>" in table["text/html"]
    assert table["text/plain"].startswith("budget ")
    assert kernel("ebbtide.disable(); train()") == expected
