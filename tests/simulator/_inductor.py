"""Telling the emulator what Inductor's kernels read and write.

Its own guess would be wrong wherever Inductor reuses a buffer.
"""

import importlib.machinery
import sys

_LAUNCHERS = "torch._inductor.runtime.triton_heuristics"


def follow_inductor(declare_roles):
    """From when the program imports it."""

    class Finder:
        def find_spec(self, name, path, target=None):
            if name != _LAUNCHERS:
                return None
            spec = importlib.machinery.PathFinder.find_spec(name, path)
            execute = spec.loader.exec_module

            def execute_and_wrap(module):
                execute(module)
                _wrap(module.CachingAutotuner, declare_roles)

            spec.loader.exec_module = execute_and_wrap
            return spec

    sys.meta_path.insert(0, Finder())


def _wrap(autotuner, declare_roles):
    run = autotuner.run

    def run_declared(kernel, *args, **kwargs):
        named = zip(kernel.fn.arg_names, args, strict=False)
        roles = [_role(kernel.fn.src, name) for name, value in named if hasattr(value, "data_ptr")]
        declare_roles("".join(roles).encode())
        try:
            return run(kernel, *args, **kwargs)
        finally:
            declare_roles(b"")

    autotuner.run = run_declared


def _role(source, name):
    """A letter for read, write or both."""
    if f"tl.store({name} " not in source:
        return "b" if f"tl.atomic_add({name} " in source else "r"
    return "b" if f"tl.load({name} " in source else "w"
