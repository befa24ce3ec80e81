"""A part of a checkpointed function that runs once, and that its replay skips."""

from collections.abc import Callable
from typing import Any

import torch

from ebbtide._manual import nesting, originals, passes
from ebbtide._manual.draws import Draws
from ebbtide._manual.errors import CheckpointError
from ebbtide._manual.excluded_results import Result, with_history
from ebbtide._manual.excluded_saves import Inputs, Saver
from ebbtide._manual.nesting import Place
from ebbtide._manual.saving import Saved, Swapper
from ebbtide._manual.selective import unselected
from ebbtide._manual.views import Layout, shards_of
from ebbtide._torch import autograd, storages

_SAME_AGAIN = "A checkpointed function must do the same in its replay as in its forward pass."


def run_excluded(
    function: Callable[..., Any], args: tuple[Any, ...], kwargs: dict[str, Any]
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
    with unselected(), passes.entered(None):
        if (replayed := enclosing[-1].replayed) is None:
            call = _Call(name)
            keep = swapper or innermost.swapper or Saved.in_place
            results = call.run(lambda: function(*args, **kwargs), inputs, innermost.hooks, keep)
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
        tensors: dict[Place, torch.Tensor],
        checkpoint: autograd.Hooks,
        keep: Callable[[torch.Tensor], Saved],
    ) -> Any:
        inputs = Inputs(tensors)
        layouts = {place: _layouts(tensor) for place, tensor in tensors.items()}
        self._draws = Draws(tensors.values())
        saver = Saver(inputs, checkpoint, keep)
        try:
            with autograd.pushed_hooks(saver, originals.unpack):
                results = function()
        finally:
            saver.close()
        self._draws.finish()
        self._handed_over = saver.handed_over
        self._changed = {
            place: (tensor.detach(), autograd.version(tensor), tensor.requires_grad)
            for place, tensor in tensors.items()
            if inputs.changed(place)
        }
        used = set(saver.handed_over)

        def note(tensor: torch.Tensor) -> Result:
            result = Result(tensor, inputs)
            if result.place is not None:
                used.add(result.place)
            return result

        self._results = nesting.replace(results, torch.Tensor, note)
        self._expected = {place: (layouts[place], inputs.versions[place]) for place in used}
        return results

    def replay(
        self, name: str, inputs: dict[Place, torch.Tensor], checkpoint: autograd.Hooks
    ) -> Any:
        if name != self._name:
            raise CheckpointError(
                f"ebbtide: the replay calls the excluded {name} where the forward pass called "
                f"{self._name}. {_SAME_AGAIN}"
            )
        for place in self._expected:
            self._check(place, inputs.get(place))
        for place in self._handed_over:
            checkpoint.pack(inputs[place])
        for place, change in self._changed.items():
            self._change(inputs[place], *change)
        self._draws.skip()
        return nesting.replace(self._results, Result, lambda result: result.replay(inputs, name))

    def _check(self, place: Place, tensor: torch.Tensor | None) -> None:
        layouts, version = self._expected[place]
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
        where = f"{place[0]}{''.join(f'[{key!r}]' for key in place[1:])}"
        raise CheckpointError(
            f"ebbtide: the input {where} of the excluded {self._name} {difference}. {_SAME_AGAIN}"
        )

    def _change(self, tensor: torch.Tensor, to: torch.Tensor, version: int, in_graph: bool) -> None:
        """Repeats what the call did to an input in place, unless that one still shows it."""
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


def _layouts(tensor: torch.Tensor) -> list[Layout]:
    return [Layout.of(shard) for shard in shards_of(tensor)]
