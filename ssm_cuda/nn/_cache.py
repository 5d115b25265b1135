"""What every layer does with its states: those of a cache, and those that a caller passes."""

import sys
from collections.abc import Callable, Sequence
from dataclasses import dataclass, field
from typing import Any, ClassVar, NamedTuple, NoReturn, TypeVar

import torch
from torch import Tensor, nn
from torch.compiler import is_compiling
from torch.fx.experimental.symbolic_shapes import statically_known_true

from .._core.checkpointing import is_checkpointed
from .._core.checks import Checker
from .._core.dtypes import ALL_FLOATS
from .._core.torch_internals import base_of, is_hooked, is_under_torch_func
from . import _errors, _snapshots

_Forward = TypeVar("_Forward", bound=Callable[..., Any])
_WIDE = {torch.float64: torch.float32, torch.complex128: torch.complex64}


@dataclass
class InferenceParams:
    """Holds the cached states of a model's layers. mamba_ssm's class of this name also works.

    While `seqlen_offset` is zero a layer starts from a zero state, and otherwise from its cached
    one. Advance it after each call. Row `i` of the input uses row `batch_size_offset + i` of the
    cache.
    """

    max_seqlen: int
    max_batch_size: int
    seqlen_offset: int = 0
    batch_size_offset: int = 0
    key_value_memory_dict: dict[Any, Any] = field(default_factory=dict)
    lengths_per_sample: Tensor | None = None

    def reset(self, max_seqlen: int, max_batch_size: int) -> None:
        """Makes the next call the start of new sequences."""
        self.max_seqlen, self.max_batch_size, self.seqlen_offset = max_seqlen, max_batch_size, 0
        if self.lengths_per_sample is not None:
            self.lengths_per_sample.zero_()


def at_least_float32(dtype: torch.dtype) -> torch.dtype:
    return torch.float64 if dtype == torch.float64 else torch.float32


def narrowed(tensor: Any, x: Tensor) -> Any:
    """The input's type decides between the kernels and the reference, and no other tensor's."""
    if isinstance(tensor, Tensor) and tensor.dtype in _WIDE and x.dtype != torch.float64:
        return tensor.to(_WIDE[tensor.dtype])
    return tensor


def widened(parameter: Tensor, x: Tensor) -> Tensor:
    """In float32, or in float64 if both it and the input are."""
    if parameter.dtype == torch.float32 or parameter.dtype == x.dtype == torch.float64:
        return parameter
    return parameter.float()


def is_traced_for_gradients() -> bool:
    """Such a graph cannot know whether a later call of it will be checkpointed."""
    return is_compiling() and torch.is_grad_enabled()


@torch.compiler.assume_constant_result
def _is_in_onnx_export() -> bool:
    """The exporter falls back on Dynamo, which would answer False."""
    return "torch.onnx" in sys.modules and torch.onnx.is_in_onnx_export()


def refuse_onnx_export(check: Checker) -> None:
    """The exporter would silently drop the writes to a cache."""
    if _is_in_onnx_export():
        raise check.invalid(
            "ONNX cannot update a cache in place. Export a call without one, or with initial_state "
            "and return_final_state."
        )


class Step:
    """The states that `step` was given. It passes them on in place of `inference_params`.

    `slots` has the keywords that make the states pools, and is empty without them.
    """

    def __init__(self, states: Sequence[Tensor], slots: dict[str, Tensor]) -> None:
        self.states, self.slots = states, slots


class GivenStates:
    """A caller's `initial_state`, which is read like a cache. Writing replaces `states`."""

    def __init__(self, states: Sequence[Tensor | None]) -> None:
        self.states = tuple(states)

    def read(self, x: Tensor) -> list[Any]:
        return [narrowed(state, x) for state in self.states]

    def write(self, *after: Tensor) -> None:
        self.states = after


# It says where a call finds its states, if it has any.
Source = InferenceParams | Step | GivenStates | None
# A forward pass returns its output, and the final states if they are asked for.
Output = Tensor | tuple[Tensor, tuple[Tensor, ...]]


class StateShape(NamedTuple):
    name: str
    axes: str  # This names the sizes in messages.
    sizes: tuple[int, ...]  # These follow the slots or the rows.


def takes_steps(forward: _Forward) -> _Forward:
    """Marks a `forward` that accepts a `Step`. A wrapper keeps the mark. An override does not."""
    forward.takes_steps = True  # type: ignore[attr-defined]
    return forward


class Cache(NamedTuple):
    """The `rows` rows from `first` on of checked states. They count as zero if the offset is."""

    states: Sequence[Tensor]
    first: int
    rows: int
    seqlen_offset: int

    def views(self) -> list[Tensor]:
        first, rows = self.first, self.rows
        # A plain comparison would give a compiler one more case to make a graph for.
        return [
            state if statically_known_true(state.shape[0] == rows) else state[first : first + rows]
            for state in self.states
        ]

    def read(self, x: Tensor) -> list[Tensor]:
        where = self.first, self.rows, self.seqlen_offset
        return [narrowed(_snapshots.read(state, *where), x) for state in self.states]

    def write(self, *after: Tensor) -> None:
        for state, rows in zip(self.states, after, strict=True):
            _snapshots.write(state, self.first, rows)


class Recurrent(nn.Module):
    """A layer from `(batch, length, d_model)` to the same, whose states can be cached."""

    _state_types: tuple[torch.dtype, ...] = ALL_FLOATS
    # These are the layer's names for the arguments of its operators, for messages.
    _argument_names: ClassVar[dict[str, str]]
    # It takes the input, a `Source`, and the layer's other arguments.
    _run: Callable[..., Tensor]

    def __init__(self, d_model: int, layer_idx: int | None) -> None:
        super().__init__()
        self.d_model, self.layer_idx = d_model, layer_idx

    def allocate_inference_cache(
        self, batch_size: int, max_seqlen: int, dtype: torch.dtype | None = None
    ) -> tuple[Tensor, ...]:
        raise NotImplementedError

    def _invalid(self, message: str) -> ValueError:
        return ValueError(f"{type(self).__name__}: {message}")

    def _checker(self) -> Checker:
        return Checker(type(self).__name__, "the input")

    def _run_from(
        self, x: Tensor, params: Source, initial_state: Any, return_final_state: Any, *others: Any
    ) -> Output:
        """A forward pass with either of these two arguments. `others` go on to `_run`."""
        self._checker().flags(return_final_state=return_final_state)
        if initial_state is None and not return_final_state:
            return self._run(x, params, *others)
        if params is not None:
            raise self._invalid(
                "initial_state and return_final_state cannot go with inference_params, whose cache "
                "holds the states"
            )
        names = [shape.name for shape in self._state_shapes()]
        states = [None] * len(names) if initial_state is None else initial_state
        is_sequence = isinstance(states, tuple | list)
        if not is_sequence or len(states) != len(names):
            got = f"{len(states)} items" if is_sequence else type(states).__name__
            expected = "a tuple of " + " and ".join(
                filter(None, [", ".join(names[:-1]), names[-1]])
            )
            raise TypeError(f"{type(self).__name__}: initial_state must be {expected}, got {got}")
        given = GivenStates(states)
        y = self._run(x, given, *others)
        return (y, given.states) if return_final_state else y  # type: ignore[return-value]

    def _state_shapes(self) -> Sequence[StateShape]:
        raise NotImplementedError

    def _check_given(self, given: GivenStates, x: Tensor, rows: int) -> None:
        check = self._checker()
        for i, (_, axes, sizes) in enumerate(self._state_shapes()):
            name = f"initial_state[{i}]"
            check.tensors(x, self._state_types, **{name: given.states[i]})
            check.shape(name, given.states[i], f"(sequences, {axes})", rows, *sizes)

    def _explain(self, error: Exception, x: Tensor, *arguments: Any) -> NoReturn:
        """Raises a call's error in the caller's terms. `arguments` go to `_check_arguments`."""

        def check_call() -> None:
            self._check_arguments(x, *arguments)
            _errors.check_parameters(self._checker(), self, x, self._parameter_shapes())

        better = _errors.explained(error, type(self).__name__, check_call, self._argument_names)
        if better is error:
            raise error
        raise better from None

    def _check_arguments(self, x: Tensor, *arguments: Any) -> None:
        """Makes the checks of a call's arguments that its operators would."""
        raise NotImplementedError

    def _parameter_shapes(self) -> dict[str, tuple[int, ...]]:
        """The shape that each parameter must have, if the layer has it."""
        raise NotImplementedError

    def _check_input(self, x: Tensor) -> None:
        if not isinstance(x, Tensor):
            self._checker().required(**{"the input": x})
        if x.dim() != 3 or x.shape[2] != self.d_model:
            expected = f"(batch, length, {self.d_model})"
            raise self._invalid(f"the input must have shape {expected}, got {tuple(x.shape)}")

    def _check_states(self, x: Tensor, states: Sequence[Tensor]) -> None:
        """Checks all but their number of slots."""
        raise NotImplementedError

    def _check_state(self, name: str, state: Tensor, x: Tensor, axes: str, *sizes: int) -> None:
        """`axes` and `sizes` are those after the slots."""
        # The full checks would cost a step a tenth of its time, so a usual state skips them.
        if (
            type(state) is Tensor
            and not is_compiling()
            and state.shape[1:] == sizes
            and state.dtype in self._state_types
            and state.device == x.device
            and 0 not in state.stride()
            and not (state.is_neg() or state.is_conj())
            and not is_under_torch_func()  # Its tensors have no address.
            and state.data_ptr() != 0
        ):
            return
        check, axes = self._checker(), f"(slots, {axes})"
        check.required(**{name: state})
        check.tensors(x, self._state_types, **{name: state})
        check.rank(name, state, axes, 1 + len(sizes))
        check.shape(name, state, axes, state.shape[0], *sizes)
        check.writable(name, state)

    def _device_of(self, parameter: Tensor) -> Any:
        """Where the layer computes. Between calls, accelerate keeps offloaded weights on "meta"."""
        for module in self.modules() if parameter.is_meta else ():
            hook = getattr(module, "_hf_hook", None)
            for each in getattr(hook, "hooks", [hook]):
                if getattr(each, "execution_device", None) is not None:
                    return each.execution_device
        return parameter.device

    def _steps_through_hooks(self) -> bool:
        """Pruning, sharding and offloading prepare the layer's own parameters in its hooks."""
        return is_hooked(self) and getattr(self.forward, "takes_steps", False)

    def _needs_gradient(self, *inputs: Tensor) -> bool:
        return torch.is_grad_enabled() and any(
            tensor.requires_grad for tensor in (*inputs, *self.parameters())
        )

    def _needs_copies(self, cache: Cache, x: Tensor, *others: Tensor) -> bool:
        """Whether the call must work on copies of the states, and store them when it ends."""
        for state in cache.states:
            if state.dtype in _WIDE and x.dtype != torch.float64:
                return True
        return self._needs_gradient(x, *others, *cache.states) or is_checkpointed()

    def _cache_key(self) -> int:
        if self.layer_idx is None:
            raise self._invalid("a layer needs a layer_idx to find its states in inference_params")
        return self.layer_idx

    def _open_cache(self, params: InferenceParams | Step, x: Tensor, rows: int | None) -> Cache:
        """Finds and checks the states, and changes nothing. Without `rows`, they are pools."""
        if is_compiling():
            refuse_onnx_export(self._checker())
        if isinstance(params, Step):
            states, first, offset = params.states, 0, 1
        else:
            first, offset = params.batch_size_offset, params.seqlen_offset
            if self._cache_key() in params.key_value_memory_dict:
                states = params.key_value_memory_dict[self.layer_idx]
            else:
                slots = max(first + (rows or 0), params.max_batch_size)
                states = self.allocate_inference_cache(slots, params.max_seqlen)
        self._check_states(x, states)
        for state in states:
            slots = state.shape[0]
            if rows is not None and not 0 <= first <= slots - rows:
                raise self._invalid(f"{rows} rows from {first} do not fit in a cache of {slots}")
            if state.requires_grad and torch.is_grad_enabled() and _is_of_leaf(state):
                raise self._invalid("a state is written, so it must not be a leaf with a gradient")
        return Cache(states, first, rows or 0, offset)

    def _close_cache(self, params: InferenceParams | Step, cache: Cache) -> None:
        """A new cache joins the others only when the call has succeeded."""
        if not isinstance(params, Step) and self.layer_idx not in params.key_value_memory_dict:
            params.key_value_memory_dict[self.layer_idx] = cache.states


def _is_of_leaf(state: Tensor) -> bool:
    base = base_of(state)
    return state.is_leaf or (base is not None and base.is_leaf)
