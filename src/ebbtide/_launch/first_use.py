"""Waiting, with no session, until a process shows that it is one that trains."""

from collections.abc import Callable

from ebbtide import _adapter
from ebbtide._session.devices import may_have_accelerator
from ebbtide._session.setup import prepare_process
from ebbtide._torch import compiler, device_routes, dispatch, workers


def await_first_use(start: Callable[[str], None], *, device: str | None, forked: bool) -> None:
    """Call ``start`` with the device of the first large tensor. A launcher never makes one.

    In RAM it takes a result that is saved for backward if the machine has an accelerator, or if the
    process is ``forked``: such a child often only writes or converts its parent's tensors.
    """

    @compiler.never_traced  # An operator in compiled code may call it.
    def on_first_use(name: str) -> bool:
        if workers.is_worker():
            stop_waiting()
        elif workers.is_starting():
            return False
        else:
            with dispatch.no_torch_function():
                start(name)
        return True

    in_ram = False
    if not forked:
        prepare_process()
        in_ram = device == "cpu" or not may_have_accelerator()
        if not in_ram:
            device_routes.watch()  # Now, since the program may take them out of torch's modules.
    _adapter.load().watch_usage(on_first_use, cpu=True, at_any_tensor=in_ram)


def stop_waiting() -> None:
    _adapter.load().stop_watching_usage()
