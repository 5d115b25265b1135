"""What an operator does under `torch.vmap`.

The samples become more rows of the batch if they share every tensor that has no such axis, and no
gradient of a shared tensor is wanted, since the kernel would sum it over the samples. Otherwise
they become more channels, on the same conditions. Failing both, each sample gets its own call.
"""

from collections.abc import Callable, Mapping, Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor

from .schema import Schema


class _Place(NamedTuple):
    """Where the samples go in one tensor."""

    position: int
    is_new: bool  # Whether they make a new axis, and do not lengthen one.


class Axes:
    """The axes of an operator's tensors, along which its work is independent.

    Args:
        shapes: For names of arguments and results, the names of their axes. Only "batch" and
            "channel" have a meaning. An axis in brackets is one that the operator would accept in
            addition, and "|" separates shapes of different ranks. Other tensors have neither axis.
        for_channels: Takes one sample's arguments by name, and gives the options that must change
            when the samples become channels.
        recomputed: What the forward pass saves in a layout that cannot be divided among samples.
            Each mapped call of the backward operator makes its own.
        dropped: The same, for what the backward operator can do without. A mapped call gets None.
    """

    def __init__(
        self,
        shapes: Mapping[str, str],
        for_channels: Callable[[dict[str, Any]], dict[str, Any]] | None = None,
        recomputed: Sequence[str] = (),
        dropped: Sequence[str] = (),
    ) -> None:
        self._shapes = {name: shape for names, shape in shapes.items() for name in names.split()}
        self.for_channels, self.recomputed = for_channels, frozenset(recomputed)
        self.dropped = frozenset(dropped)

    def place(self, name: str, rank: int, axis: str) -> _Place | None:
        for shape in self._shapes.get(name.removeprefix("grad_"), "").split("|"):
            names = shape.split()
            present = [each for each in names if each.isalpha()]
            unnamed = rank - len(present)
            if unnamed == 0 or (unnamed > 0 and "..." in names):
                if f"[{axis}]" in names:
                    return _Place(names.index(f"[{axis}]"), is_new=True)
                if axis in present:
                    return _Place(unnamed + present.index(axis), is_new=False)
        return None


class _MappedCall:
    """One call under vmap. Each tensor in `mapped` has the samples on its first axis."""

    def __init__(
        self, schema: Schema, axes: Axes, size: int, in_dims: Sequence[Any], args: Sequence[Any]
    ) -> None:
        self.schema, self.axes, self.size = schema, axes, size
        self.args = dict(zip(schema.names, schema.Arguments(*args), strict=True))
        self.args |= {name: None for name in axes.recomputed | axes.dropped if name in self.args}
        self.mapped = {
            name: self.args[name].movedim(dim, 0)
            for name, dim in zip(schema.names, in_dims, strict=False)
            if isinstance(dim, int) and self.args[name] is not None
        }

    def _run(self, changes: dict[str, Any], dense: Sequence[str]) -> tuple[Any, ...]:
        args = self.args | changes
        args |= {name: args[name].contiguous() for name in dense if args.get(name) is not None}
        for name in args.keys() & self.axes.recomputed:
            forward = Schema(self.schema.name.removesuffix("_backward") + "_forward")
            made = forward.overload(*[args[each] for each in forward.names])
            args[name] = made[forward.results.index(name)]
        results = self.schema.overload(*args.values())
        return results if isinstance(results, tuple) else (results,)

    def places(self, axis: str) -> dict[str, _Place] | None:
        """For each tensor that has the axis, or None if the samples cannot go there."""
        if self.size == 0 or (axis == "batch" and self.args.get("cu_seqlens") is not None):
            return None
        wanted = self.schema.wanted(self.args.get("output_mask", 0))
        places = {}
        for name, value in self.args.items():
            if not isinstance(value, Tensor):
                continue
            place = self.axes.place(name, value.dim() - (name in self.mapped), axis)
            if place is not None:
                places[name] = place
            elif name in self.mapped or name in wanted:
                return None
        return places

    def folded(
        self, axis: str, places: dict[str, _Place], names: Sequence[str], dense: Sequence[str]
    ) -> list[tuple[Any, int | None]]:
        """Makes one call. It returns each result with the position of the samples in it."""
        changes: dict[str, Any] = {}
        if axis == "channel" and self.axes.for_channels is not None:
            changes = self.axes.for_channels(self.args | {k: v[0] for k, v in self.mapped.items()})
        for name, (position, is_new) in places.items():
            tensor = self.mapped.get(name)
            if tensor is None:
                tensor = self.args[name].expand(self.size, *self.args[name].shape)
            tensor = tensor.movedim(0, position)
            changes[name] = tensor if is_new else tensor.flatten(position, position + 1)

        def unfolded(name: str, result: Tensor | None) -> tuple[Any, int | None]:
            if result is None or result.shape == (0,):  # It stands for a result that is absent.
                return result, None
            of_argument = places.get(name.removeprefix("grad_"))
            place = of_argument or self.axes.place(name, result.dim(), axis)
            if place is None:
                return result, None
            if not place.is_new:
                sizes = self.size, result.shape[place.position] // self.size
                result = result.unflatten(place.position, sizes)
            return result, place.position

        return [unfolded(*each) for each in zip(names, self._run(changes, dense), strict=True)]

    def one_by_one(self, dense: Sequence[str]) -> list[tuple[Any, int | None]]:
        # Without samples, a call on zeros finds the shapes of the results.
        samples = {
            name: tensor.unbind() if self.size else [tensor.sum(0, dtype=tensor.dtype)]
            for name, tensor in self.mapped.items()
        }
        calls = [
            self._run({name: tensors[i] for name, tensors in samples.items()}, dense)
            for i in range(max(self.size, 1))
        ]
        return [
            (None, None) if results[0] is None else (torch.stack(results)[: self.size], 0)
            for results in zip(*calls, strict=True)
        ]


def register(schema: Schema, axes: Axes, results: Sequence[str], dense: Sequence[str] = ()) -> None:
    """Gives an operator its rule. `results` names its results.

    `dense` names the arguments that a forward pass has made, and that must stay contiguous.
    """

    def rule(info: Any, in_dims: Sequence[Any], *args: Any) -> tuple[Any, Any]:
        call = _MappedCall(schema, axes, info.batch_size, in_dims, args)
        for axis in ("batch", "channel"):
            if places := call.places(axis):
                found = call.folded(axis, places, results, dense)
                break
        else:
            found = call.one_by_one(dense)
        values, out_dims = zip(*found, strict=True)
        return found[0] if len(found) == 1 else (values, out_dims)

    torch.library.register_vmap(schema.overload, rule)
