"""Starting the emulated CUDA: in this process, or in the environment of another."""

import atexit
import contextlib
import ctypes
import functools
import json
import os
import re
import sys
import time
from pathlib import Path

from simulator._controls import Controls
from simulator._inductor import follow_inductor

_SETTINGS = "EBBTIDE_EMULATOR"


class CudaControls(Controls):
    def driver_started(self):
        """Whether anything has made the driver read CUDA_VISIBLE_DEVICES."""
        self._library.sim_driver_started.restype = ctypes.c_bool
        return self._library.sim_driver_started()

    def contexts(self):
        """The visible devices on which this process has a context."""
        started = self._library.sim_contexts()
        return [index for index in range(self._devices) if started >> index & 1]

    def empty_pinned_cache(self):
        sys.modules["torch"]._C._host_emptyCache()


def environment(**settings):
    """The variables under which any program, and its children, find the emulated CUDA.

    The settings are `devices`, `profile`, and the options of `Controls.configure`.
    """
    from simulator._build import build

    folder = build("emulated_cuda")

    def before(name, *entries):
        others = os.environ.get(name, "").split(os.pathsep)
        return os.pathsep.join(dict.fromkeys(filter(None, [*map(str, entries), *others])))

    return {
        _SETTINGS: json.dumps({"folder": str(folder), **settings}),
        "CUDA_VISIBLE_DEVICES": ",".join(map(str, range(settings.get("devices", 1)))),
        "LD_PRELOAD": before("LD_PRELOAD", folder / "libcuda.so.1"),
        "LD_LIBRARY_PATH": before("LD_LIBRARY_PATH", folder),
        "TRITON_LIBCUDA_PATH": str(folder),
        "USE_HUB_KERNELS": "0",  # Those that transformers downloads would compute nothing.
        "PYTHONPATH": before("PYTHONPATH", folder, Path(__file__).resolve().parents[1]),
    }


def start_cuda(**settings):
    """Put this process and its children on the emulated CUDA, for good. Returns its controls."""
    if "torch" in sys.modules and not is_emulated():
        raise RuntimeError("torch is bound to the real CUDA. Call this before importing it.")
    if not is_emulated():
        os.environ.update(environment(**settings))
    return cuda()


def is_emulated():
    return _SETTINGS in os.environ


def cuda():
    """The controls of the emulated CUDA that this process runs on. torch calls it on import."""
    controls = _load()
    import torch  # noqa: F401

    _wrap_kernels_at_first_use()
    return controls


@functools.cache
def _load():
    settings = json.loads(os.environ[_SETTINGS])
    folder = Path(settings.pop("folder"))
    # Loaded first and globally, its functions take the place of those that torch is linked with.
    library = ctypes.CDLL(folder / "libcuda.so.1", ctypes.RTLD_GLOBAL)
    controls = CudaControls(library, **settings)
    ctypes.CDLL(folder / "libnvidia-ml.so.1")
    follow_inductor(library.sim_declare_roles)
    atexit.register(_fail_on_races, controls)
    atexit.register(_let_autograd_finish)
    return controls


@functools.cache
def _wrap_kernels_at_first_use():
    """By then torch has registered its Python kernels, so these are wrapped too."""
    library = Path(json.loads(os.environ[_SETTINGS])["folder"], "libcuda-kernels.so")
    sys.modules["torch"].cuda._lazy_call(lambda: ctypes.PyDLL(library).sim_install_cuda())


def _let_autograd_finish():
    """A device's autograd thread frees its task after `backward` has returned, and takes the GIL
    for that. If Python has begun to finalize by then, torch aborts. On a busy machine it may have.
    """
    deadline = time.monotonic() + 10
    for thread in Path("/proc/self/task").iterdir():
        with contextlib.suppress(OSError):  # It has just ended.
            # Reading releases the GIL, so a thread that waits for the GIL shows as running.
            while re.search(r"\(pt_autograd.*\) [RD]", (thread / "stat").read_text()):
                if time.monotonic() > deadline:
                    return
                time.sleep(0.001)


def _fail_on_races(controls):
    if races := controls.races():
        sys.stdout.flush()
        print("The emulated CUDA found faults:", *races, sep="\n  ", file=sys.stderr, flush=True)
        os._exit(os.EX_SOFTWARE)
