"""Running a script or a module in this process, as the ``python`` command would."""

import builtins
import importlib.machinery
import os
import pkgutil
import runpy
import sys
from types import ModuleType, TracebackType
from typing import Literal, NamedTuple

from ebbtide._launch.messages import is_ours, trim_traceback_on_exit

# Modules that import torch only to start other processes.
_LAUNCHERS = ("torch.distributed.run", "torch.distributed.launch", "accelerate.commands", "trl.cli")


class Program(NamedTuple):
    name: str  # A script's path, or the name of a module or of a program on PATH.
    kind: Literal["script", "module", "command"]
    arguments: list[str]

    def is_launcher(self) -> bool:
        return self.kind == "module" and self.name.startswith(_LAUNCHERS)

    def command(self) -> list[str]:
        """For running it in another process."""
        python = {"script": [sys.executable, "--"], "module": [sys.executable, "-m"], "command": []}
        return [*python[self.kind], self.name, *self.arguments]


def run_as_main(program: Program) -> None:
    """Run ``program`` as ``__main__``.

    Its exceptions pass through to the interpreter, which already knows the exit codes, the hooks
    and the order of shutdown.
    """
    # It stays installed, unlike runpy.run_path's: threads and exit handlers may pickle from it.
    main = sys.modules["__main__"] = ModuleType("__main__")
    vars(main).update(__builtins__=builtins)
    # From 3.14 on they are computed when first read, unless the module has some already.
    if sys.version_info < (3, 14):
        main.__annotations__ = {}
    sys.argv = ["-m" if program.kind == "module" else program.name, *program.arguments]
    path = os.path.abspath(program.name)
    try:
        # The private function is the one that the interpreter itself calls in these two cases.
        if program.kind == "module":
            _set_first_path(os.getcwd())
            runpy._run_module_as_main(program.name)  # type: ignore[attr-defined]
        elif pkgutil.get_importer(path) is not None:  # A folder or a zip file.
            _set_first_path(path, always=True)
            runpy._run_module_as_main("__main__", alter_argv=False)  # type: ignore[attr-defined]
        else:
            _set_first_path(os.path.dirname(os.path.realpath(path)))
            _run_file(path, main)
    except SystemExit:
        raise
    except BaseException as error:
        if not is_ours(error):
            trim_traceback_on_exit(_without_our_frames(error.__traceback__))
        elif place := _last_line_in(main, error.__traceback__):
            error.add_note(f"Raised at {place}.")
        raise


def _set_first_path(folder: str, *, always: bool = False) -> None:
    if not sys.flags.safe_path:
        sys.path[0] = folder
    elif always:
        sys.path.insert(0, folder)


def _run_file(path: str, main: ModuleType) -> None:
    with open(path, "rb") as file:
        if path.endswith(".pyc"):
            code = pkgutil.read_code(file)
            main.__loader__ = importlib.machinery.SourcelessFileLoader("__main__", path)
        else:
            code = compile(file.read(), path, "exec", dont_inherit=True)
            main.__loader__ = importlib.machinery.SourceFileLoader("__main__", path)
    if code is None:
        raise RuntimeError("Bad magic number in .pyc file")
    vars(main).update(__file__=path, __cached__=None)
    exec(code, vars(main))


def _without_our_frames(traceback: TracebackType | None) -> TracebackType | None:
    while traceback is not None and traceback.tb_frame.f_globals is globals():
        traceback = traceback.tb_next
    return traceback


def _last_line_in(main: ModuleType, traceback: TracebackType | None) -> str | None:
    place = None
    while traceback is not None:
        if traceback.tb_frame.f_globals is vars(main):
            place = f"{traceback.tb_frame.f_code.co_filename}, line {traceback.tb_lineno}"
        traceback = traceback.tb_next
    return place
