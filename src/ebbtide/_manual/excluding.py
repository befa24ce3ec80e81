"""A part of a checkpointed function that runs once, and that its replay skips."""

import contextlib
import functools
from collections.abc import Callable
from typing import Any, NamedTuple

import torch

from ebbtide._manual import nesting, originals, passes
from ebbtide._manual.errors import CheckpointError
from ebbtide._manual.excluded_results import Elided, Result, with_history
from ebbtide._manual.excluded_saves import Inputs, Saver
from ebbtide._manual.nesting import KeyPath
from ebbtide._manual.policy import CheckpointPolicy
from ebbtide._manual.region import Region, SwapOptions
from ebbtide._manual.rng import RngAdvance
from ebbtide._manual.saving import Saved, Swapper
from ebbtide._manual.selective import without_selective_modes
from ebbtide._manual.views import Layout, shards_of
from ebbtide._torch import autograd, storages, tensor_info

_MUST_REPEAT = "A checkpointed function must do the same in its replay as in its forward pass."


class ExcludeOptions(NamedTuple):
    save_output: bool = True
    swap: SwapOptions | None = None


def run_excluded(
    options: ExcludeOptions,
    function: Callable[..., Any],
    args: tuple[Any, ...],
    kwargs: dict[str, Any],
) -> Any:
    # The compiler decides for itself what a graph recomputes.
    if torch.compiler.is_compiling() or not (enclosing := passes.enclosing()):
        return function(*args, **kwargs)
    innermost, swapper = enclosing[0], Swapper.on_top()
    # Under other hooks, such as those of a checkpoint of torch's own, it belongs to their region.
    if innermost.hooks is None or not (swapper or autograd.top_hooks() == innermost.hooks):
        return function(*args, **kwargs)

    name = getattr(function, "__name__", None) or type(function).__name__
    inputs = nesting.tensors_in({"args": args, "kwargs": kwargs})
    with without_selective_modes(), passes.entered(None), contextlib.ExitStack() as stack:
        if (replayed := enclosing[-1].replayed) is None:
            call = _Call(name)
            region = options.swap and stack.enter_context(Region(options.swap))
            keep = Swapper(region, None) if region else swapper or innermost.swapper
            # The replay will not have these, so what the part saves of them is kept.
            inputs = {
                path: tensor
                for path, tensor in inputs.items()
                if not any(_storages_of(tensor) & each.elided for each in enclosing)
            }
            run = functools.partial(function, *args, **kwargs)
            results = call.run(run, inputs, innermost.hooks, keep or Saved.in_place)
            if not options.save_output:
                elided = call.elide_results()
                for each in enclosing:
                    each.elided |= elided
            elif region and region.accepts_hints:
                call.swap_results(region)
        else:
            call = next(replayed, None) or _Call("nothing")
            results = call.replay(name, inputs, innermost.hooks)
    for each in enclosing:
        if each.replayed is None:
            each.excluded.append(call)
    return results


class _Call:
    """All that a replay needs to stand in for one call."""

    def __init__(self, name: str) -> None:
        self._name = name

    def run(
        self,
        function: Callable[[], Any],
        tensors: dict[KeyPath, torch.Tensor],
        checkpoint: autograd.Hooks,
        keep: Callable[[torch.Tensor], Saved],
    ) -> Any:
        inputs = Inputs(tensors)
        layouts = {path: _layouts(tensor) for path, tensor in tensors.items()}
        self._rng = RngAdvance(tensors.values())
        saver = Saver(inputs, checkpoint, keep)
        try:
            with autograd.pushed_hooks(saver, originals.unpack):
                results = function()
        finally:
            saver.close()
        self._rng.finish()
        self._handed_over = saver.handed_over
        self._changed = {
            path: (tensor.detach(), autograd.version(tensor), tensor.requires_grad)
            for path, tensor in tensors.items()
            if inputs.changed(path)
        }
        used = set(saver.handed_over)

        def note(tensor: torch.Tensor) -> Result:
            result = Result(tensor, inputs)
            if result.path is not None:
                used.add(result.path)
            return result

        self._results = nesting.replace(results, torch.Tensor, note)
        self._expected = {path: (layouts[path], inputs.versions[path]) for path in used}
        return results

    def elide_results(self) -> set[int]:
        """Return the storages of the results that it no longer caches."""
        elided: set[int] = set()

        def elide(result: Result) -> Result | Elided:
            if result.cached is None:
                return result
            elided.update(_storages_of(result.cached))
            return Elided(self._name)

        self._results = nesting.replace(self._results, Result, elide)
        return elided

    def swap_results(self, region: Region) -> None:
        results: list[Result] = []
        nesting.replace(self._results, Result, results.append)
        cached = [each.cached for each in results if each.cached is not None]
        self._hold = region.hint(
            [tensor for tensor in cached if not tensor_info.is_parameter(tensor)],
            CheckpointPolicy.MUST_SWAP,
            for_replay=True,
            even_if_shared=True,
        )

    def replay(
        self, name: str, inputs: dict[KeyPath, torch.Tensor], checkpoint: autograd.Hooks
    ) -> Any:
        if name != self._name:
            raise CheckpointError(
                f"ebbtide: the replay calls the excluded {name} where the forward pass called "
                f"{self._name}. {_MUST_REPEAT}"
            )
        for path in self._expected:
            self._check(path, inputs.get(path))
        for path in self._handed_over:
            checkpoint.pack(inputs[path])
        for path, change in self._changed.items():
            self._change(inputs[path], *change)
        self._rng.skip()
        return nesting.replace(self._results, Result, lambda result: result.replay(inputs, name))

    def _check(self, path: KeyPath, tensor: torch.Tensor | None) -> None:
        layouts, version = self._expected[path]
        if tensor is None:
            difference = "is a tensor in the forward pass, and not in the replay"
        elif (now := _layouts(tensor)) != layouts:
            difference = (
                f"has another dtype or layout in the replay: {', '.join(map(str, now))}, and not "
                f"{', '.join(map(str, layouts))}"
            )
        elif autograd.version(tensor) != version:
            difference = (
                f"is at version {autograd.version(tensor)} in the replay, and was at {version} in "
                "the forward pass, so it has been changed in place"
            )
        else:
            return
        where = f"{path[0]}{''.join(f'[{key!r}]' for key in path[1:])}"
        raise CheckpointError(
            f"ebbtide: the input {where} of the excluded {self._name} {difference}. {_MUST_REPEAT}"
        )

    def _change(self, tensor: torch.Tensor, to: torch.Tensor, version: int, in_graph: bool) -> None:
        """Repeat the call's in-place change of an input, unless the replay has the same storage."""
        if [*map(storages.identity, shards_of(tensor))] == [*map(storages.identity, shards_of(to))]:
            return
        if autograd.version(to) != version:
            raise CheckpointError(
                f"ebbtide: a tensor cached for the replay has been mutated: the excluded "
                f"{self._name} changed an input in place, and so did later code. Make one of those "
                "changes out of place."
            )
        tensor.copy_(with_history(to) if in_graph else to)
        autograd.set_version(tensor, version)


def _storages_of(tensor: torch.Tensor) -> set[int]:
    return set(map(storages.identity, shards_of(tensor)))


def _layouts(tensor: torch.Tensor) -> list[Layout]:
    return [Layout.of(shard) for shard in shards_of(tensor)]
