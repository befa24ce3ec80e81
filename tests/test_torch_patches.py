"""A torch that lacks a function which ebbtide patches is refused, with the next step."""

import inspect
import types

import pytest
import torch
from commands import EBBTIDE, call
from support import run_python
from torch.torch_version import TorchVersion

from ebbtide._torch import patch


def test_functions_properties_and_class_methods_keep_their_kind_when_wrapped():
    class Owner:
        def method(self, x):
            """Its own text."""
            return x

        value = property(lambda self: 2)
        of_class = classmethod(lambda cls, x: x)
        static = staticmethod(lambda x: x)

    for name in ("method", "value", "of_class", "static"):
        patch.wrap(Owner, name, lambda original, /, *args, **kwargs: -original(*args, **kwargs))
    owner = Owner()
    assert (owner.method(x=1), owner.value, Owner.of_class(3), owner.static(4)) == (-1, -2, -3, -4)
    assert Owner.method.__doc__ == "Its own text."
    assert list(inspect.signature(Owner.method).parameters) == ["self", "x"]


@pytest.mark.parametrize("change", [patch.wrap, patch.replace])
def test_a_missing_name_is_an_error_that_gives_the_next_step(change):
    with pytest.raises(RuntimeError, match=r"no torch\._C\._gone.*Upgrade ebbtide.*pip install"):
        change(torch._C, "_gone", print)
    assert not hasattr(torch._C, "_gone")


@pytest.mark.parametrize("version", ["2.11.0+cu130", "2.15.1", "2.16.0a0+git1234"])
def test_an_older_torch_may_lack_a_recent_name(monkeypatch, version):
    monkeypatch.setattr(torch, "__version__", TorchVersion(version))
    assert patch.find_recent(types.SimpleNamespace(), "new") is None
    assert patch.find_recent(types.SimpleNamespace(new=1), "new") == 1


@pytest.mark.parametrize("version", ["2.16.0+cpu", "2.17.0.dev20270101", "2.100.0", "3.0.0"])
def test_a_newer_torch_may_not_lack_a_recent_name(monkeypatch, version):
    monkeypatch.setattr(torch, "__version__", TorchVersion(version))
    with pytest.raises(patch.MissingNameError):
        patch.find_recent(types.SimpleNamespace(), "new")


def test_patches_that_failed_fail_again_and_are_not_applied_twice():
    owner = types.SimpleNamespace(present=lambda: 0)

    @patch.once
    def install():
        patch.wrap(owner, "present", lambda original: original() + 1)
        patch.wrap(owner, "absent", print)

    for _ in range(2):
        with pytest.raises(patch.MissingNameError, match=r"^ebbtide: torch .*absent"):
            install()
    assert owner.present() == 1


def test_a_renamed_route_to_a_devices_memory_is_not_skipped():
    script = """
        import torch
        from ebbtide._torch import device_routes

        del torch.Tensor.__cuda_array_interface__
        try:
            device_routes.watch()
        except RuntimeError as error:
            print(error)
    """
    assert "has no Tensor.__cuda_array_interface__" in run_python(script).stdout


def test_a_program_does_not_start_under_such_a_torch(tmp_path):
    script = tmp_path / "train.py"
    script.write_text(
        "from ebbtide._base.import_hook import after_import\n"
        "import sys\n"
        "after_import('torch.optim.optimizer', lambda: delattr(sys.modules['torch._C'], NAME))\n"
        "NAME = '_to_dlpack_versioned'\n"
        "import torch\n"
        "print('trained')\n"
    )
    result = call(*EBBTIDE, "run", "--device=cpu", script)
    (line,) = result.stderr.splitlines()
    assert (result.returncode, result.stdout) == (1, "")
    assert "has no torch._C._to_dlpack_versioned" in line
