"""The compiled adapter (csrc/torch/python/). Storages are addresses of live StorageImpls."""

from collections.abc import Callable
from types import CodeType
from typing import Any

from ebbtide.planning import Limits, Plan, Trace

_Fields = dict[str, Any]

class Invalid(Exception):
    """The bare reason why a trace, limits or a plan cannot be used."""

sees_capture: bool

class Options:
    def __init__(
        self,
        *,
        budget: int,
        most: int,
        own_cap: int | None,
        min_size: int,
        host_budget: int,
        spill_folder: bytes,
        disk_cap: int | None,
        disk_room: int | None,
        disk_bandwidth: float | None,
        threads: int,
        busy_cores: bool,
        recompute: bool,
        plans_itself: bool,
    ) -> None: ...

class Session:
    """See csrc/torch/session.h. A device is the number that ``add`` returned."""

    def add(self, device: str, options: Options, /) -> int: ...
    def enter(
        self, device: int, storages: list[int], switch_cap: Callable[[int | None], None] | None, /
    ) -> None: ...
    def resize(self, device: int, budget: int, most: int, own_cap: int | None, /) -> None: ...
    def end_step(self) -> None: ...
    def leave(self) -> None: ...
    def close(self, device: int, room: int, /) -> None:
        """Stop, and load up to ``room`` bytes of swapped storages."""
    def stats(self, device: int, /) -> tuple[_Fields, _Fields, _Fields, _Fields | None]:
        """Return the totals, the last step, the bytes in each tier, and the prediction."""
    def replaying(self, device: int, /) -> bool: ...
    def unplanned_step(self, device: int, /) -> tuple[int, _Fields] | None:
        """Return the last step's structure and limits, if it has no plan."""
    def set_plan(self, device: int, structure: int, plan: Plan, /) -> None: ...
    def has_record(self, device: int, /) -> bool: ...
    def last_record(self, device: int, /) -> _Fields | None:
        """See csrc/torch/python/record_bindings.cpp."""

def abandon_transfers() -> None:
    """For a program that is being interrupted: cut short the transfers to and from RAM."""

def take_disk_failure() -> bytes:
    """Return why a write failed that RAM's session did without, or nothing."""

class Forecaster:
    """See csrc/plan/forecaster.h."""

    def __init__(
        self,
        trace: Trace,
        *,
        on_cpu: bool,
        budget: int,
        limit: int,
        headroom: int,
        released_code: int,
        sketch: bool,
    ) -> None: ...
    def demand(self) -> list[int]: ...
    def overhead(self) -> int: ...
    def roomy_peak(self) -> int: ...
    def roomy_budget(self) -> int: ...
    def smallest_budget(self, limits: Limits, /) -> int: ...
    def predict(self, budget: int, limits: Limits, /) -> _Fields: ...

class Pool:
    def __init__(self, *, cap: int, largest_slab: int, device_type: str | None) -> None: ...
    def acquire(self, empty_storage: int, size: int, /) -> None:
        """Give the storage a block's memory."""
    def release(self, storage: int, offset: int, event: object, /) -> None: ...
    def reset(self) -> None: ...
    def trim(self) -> None: ...
    def poll(self) -> None: ...
    def held(self) -> int: ...
    def pageable(self) -> int: ...

class SwapHint:
    """See csrc/engine/hints/swap_hint.h."""

    def __init__(
        self,
        *,
        policy: str | None,
        region: int,
        group: int,
        for_replay: bool,
        even_if_shared: bool,
        lapses: bool,
        packed: bool,
        pool: Pool | None,
    ) -> None: ...

class Hold:
    """Hints that last as long as this does, and the tensors that it holds for them."""

    def __init__(self, tensor: object, /) -> None: ...
    @property
    def tensor(self) -> Any: ...
    def take(self) -> Any: ...
    def give(self, tensor_impl: int, hint: SwapHint, /) -> bool:
        """Return False if the tensor's device has no session."""
    def unchanged(self) -> bool: ...
    def reach(self) -> None:
        """Start the loads that the running backward node is due."""

class Command:
    launch_offload: Command
    wait_offload: Command
    launch_load: Command
    wait_load: Command
    abort_group: Command

def command(group: int, command: Command, /) -> None: ...
def end_region(region: int, first_node: int, /) -> None: ...
def call_from_here(first_node: int, last_node: int, /) -> None:
    """Load what those nodes need once a backward pass reaches the newest node."""

def report_failed_swaps() -> None: ...
def stand_by(device: str, options: Options, /) -> None: ...
def grant(tensor_impl: int, /) -> bool:
    """Whether the entered session has room to spare for it."""

def rest() -> bool:
    """Unpin idle memory. Return whether the device still has a session standing by."""

def make_plan(trace: Trace, limits: Limits, /) -> tuple[list[_Fields], list[_Fields]]:
    """Return the swaps and the drops."""

def simulate(trace: Trace, limits: Limits, plan: Plan, /) -> _Fields: ...
def watch_frames(module_call: CodeType, step: CodeType, libraries: list[str], /) -> None: ...
def waits() -> tuple[float, int]:
    """Return the seconds that the process has stalled, and the bytes that it has waited for."""

def set_error_types(
    budget_error: Callable[[str, int], Exception], spill_error: type, /
) -> None: ...
def keep(storages: list[int], /) -> None: ...
def allocate_below(empty_storage: int, size: int, options: Options, /) -> None: ...
def lend_address(storage: int, /) -> None: ...
def watch_data_ptr(
    tensor_methods: list[object], storage_method: object, address_type: type[int], /
) -> None: ...
def watch_ram_routes(
    tensor_type: type,
    storage_type: type,
    parameter_type: type,
    reader: object,
    views: list[object],
    addresses: list[object],
    library_folders: list[bytes],
    /,
) -> None: ...
def before_finalizing() -> None: ...
def make_room_for_library(size: int, /) -> None: ...
def make_room_for_exit() -> None: ...
def mark_external_view(storage: int, /) -> None: ...
def watch_signal_setters(handler_setters: list[object], mask_setter: object, /) -> None: ...
def set_stock_kernels(stock: bool, /) -> bool:
    """Return whether the CPU's session was recomputing until now."""

def watch_extension_function(function: object, tensor_type: type, name: str, /) -> None: ...
def links_torch_python(library: bytes, /) -> bool: ...
def watch_dlpack_exchange(capsule: object, /) -> None: ...
def run_collective(storages: list[int], function: Callable[[], Any], /) -> Any: ...
def take_over(device_storage: int, /) -> None: ...
def manages_device() -> bool: ...
def learn_slices(slice_of_a_storage: int, /) -> None: ...
def has_work() -> bool:
    """Whether any device has a session, or storages that one left away, or the CPU is watched."""

def watch_usage(
    on_first_use: Callable[[str], bool | None], cpu: bool, at_any_tensor: bool = False
) -> None:
    """Report each accelerator's first large tensor, and with ``cpu`` RAM's first saved result."""

def before_termination(last_words: Callable[[], None], /) -> None:
    """See csrc/os/termination.h."""

def bytes_away(device_index: int, /) -> int:
    """See Engine::bytes_away."""

def stop_watching_usage() -> None: ...
def take_training_devices() -> list[str]:
    """Return where backward passes have computed on large tensors, since the last call."""

def hook_operator(qualified_name: str, /) -> None: ...
def unhook_removed_operators() -> None: ...
def enter_opaque(name: str, /) -> None: ...
def leave_opaque() -> None: ...
def kernel_features() -> dict[str, bool]: ...
def probe_disk(folder: bytes, size: int, /) -> tuple[float, float, bool]:
    """Return the write and read speeds in bytes a second, and whether I/O is direct."""
