"""The Python side of every operator."""

import inspect
from collections.abc import Callable, Mapping, Sequence
from contextlib import nullcontext
from typing import Any, Literal, NoReturn, ParamSpec, Protocol, TypeVar, cast, overload

import torch
from torch import Tensor
from torch.compiler import is_compiling

from . import backends, check_only, flops, library, torch_internals, views, writes
from .autograd import Derivative, Forward
from .batching import Axes
from .check_only import PLAIN_TENSORS
from .checkpointing import refuse_replay
from .checks import Checker
from .dtypes import DOUBLES
from .higher_order import has_tangents
from .schema import Schema, optional_schema

OPERATORS: dict[str, "Operator"] = {}


class Operator:
    """Registers an operator's shapes, derivatives and cost. Calling it is a function's whole work.

    A call goes to the kernel first, whose checks are the only ones, and which changes nothing when
    it refuses. If it fails, the checks alone run again to find the type of the error. The call
    itself is never repeated.

    Args:
        name: Its name in `torch.ops.ssm_cuda`.
        shapes: Takes the arguments as a named tuple, and returns empty results. Those that
            _NAME_forward adds come last.
        multiply_adds: Its count for `torch.utils.flop_counter`, which its overloads share.
        axes: Where vmap may put its samples. Without them, each sample gets its own call.
        modes: For each argument that the schema has as a number, the names that backends get.
        host_scalar: An argument without axes that may be float64, and on the CPU.
        forward, backward: The parts of the derivative that are written in Python, if any.
        plain: The operator as differentiable calls, if it has no reference.
        plain_backward: The same for its backward operator, if that lacks some of its arguments.
        is_traced: Whether a compiler may see the operator write a view.
    """

    def __init__(
        self,
        name: str,
        shapes: Callable[[Any], Any],
        multiply_adds: flops.MultiplyAdds,
        axes: Axes | None = None,
        *,
        modes: Mapping[str, Sequence[str | None]] | None = None,
        host_scalar: str | None = None,
        forward: Forward | None = None,
        backward: Callable[..., Any] | None = None,
        plain: Callable[..., Any] | None = None,
        plain_backward: Callable[..., Any] | None = None,
        is_traced: bool = True,
    ) -> None:
        self.schema = schema = Schema(name)
        self._shapes, self._modes = shapes, dict(modes or {})
        self._kernel = torch_internals.without_wrapper(schema.overload)
        self._input = next(i for i in schema.tensors if i not in schema.written)
        self._scalar_index = schema.names.index(host_scalar) if host_scalar else None
        self._options = [
            (i, parameter.plain_classes, parameter)
            for i, parameter in enumerate(schema.parameters)
            if i not in schema.tensors
        ]
        self._register_shapes(schema)
        if schema.written:
            writes.track(schema)
            if is_traced:
                views.register(schema)
        else:
            self._plain = plain or self._reference
            self._derivative = Derivative(
                schema, axes or Axes({}), self._plain, forward, backward, plain_backward
            )
            library.LIBRARY.impl(schema.overload, self._autograd_kernel, "Autograd")
            if self._derivative.forward_schema is not schema:
                self._register_shapes(self._derivative.forward_schema)
        if "." not in name:
            flops.register(schema, multiply_adds)
            if optional_schema(f"{name}.out"):
                self._with_out = Operator(f"{name}.out", lambda a: (), multiply_adds, modes=modes)
        OPERATORS[name] = self

    def _register_shapes(self, schema: Schema) -> None:
        def fake_kernel(*args: Any) -> Any:
            results = self._shapes(self.checked(args))
            results = (results,) if isinstance(results, Tensor) else results[: len(schema.results)]
            return results[0] if len(results) == 1 else tuple(results) or None

        torch.library.register_fake(schema.overload, fake_kernel)

    def _autograd_kernel(self, *args: Any) -> Any:
        if torch_internals.is_exporting_to_onnx():
            return self._in_place_of_kernel(backends.for_onnx, self.schema.Arguments(*args))
        if has_tangents(args):
            return self._plain(*self.checked(args))
        return self._derivative.kernel(*args)

    def _reference(self, *args: Any) -> Any:
        return self._in_place_of_kernel(backends.reference, args)

    def _in_place_of_kernel(self, find: Callable[[str], Any], args: Sequence[Any]) -> Any:
        """Calls a backend's function with the operator's arguments, for the operator's results."""
        function, args, scalar = find(self.schema.base_name), list(args), self._scalar_index
        if scalar is not None and args[scalar] is None:
            args[scalar] = inspect.signature(function).parameters[self.schema.names[scalar]].default
        results = self._call_backend(function, args, return_final_state=True)
        if isinstance(results, Tensor) and len(self.schema.results) == 2:
            return results, results.new_empty(0, dtype=torch.float32)
        return results

    def __call__(self, *args: Any, return_final_state: Any = True, out: Any = None) -> Any:
        """Takes every argument of the schema, in its order.

        If `return_final_state` is false, the result is the first of the operator's two.
        """
        if out is not None:
            place = self._with_out.schema.names.index("out")
            self._with_out(*args[:place], out, *args[place:])
            return out
        is_plain = not is_compiling() and type(return_final_state) is bool
        needs_gradient = self.survey(args) if is_plain else None
        if needs_gradient is None:
            return self._dispatch(args, return_final_state)
        results = self.run(args, needs_gradient)
        return results if return_final_state else results[0]

    def survey(self, args: Sequence[Any]) -> bool | None:
        """Whether a plain eager call of the kernels needs a gradient. None for any other call."""
        if backends.get_backend() != "native" or torch_internals.is_transformed():
            return None
        for index, plain_classes, parameter in self._options:
            if type(args[index]) not in plain_classes and not parameter.is_plain(args[index]):
                return None
        requires_grad = False
        for index in self.schema.tensors:
            tensor = args[index]
            if tensor is None:
                continue
            if type(tensor) not in PLAIN_TENSORS:
                return None
            if tensor.dtype in DOUBLES and index != self._scalar_index:
                return None
            requires_grad = requires_grad or tensor.requires_grad
        x = args[self._input]
        if x is None or not (x.is_cpu or library.has_kernels(x.device)):
            return None
        needs_gradient = requires_grad and torch.is_grad_enabled()
        if self.schema.written and (needs_gradient or torch_internals.backward_pass() != -1):
            return None
        return needs_gradient

    def run(self, args: Sequence[Any], needs_gradient: bool) -> Any:
        """For a surveyed call. It does the work of the autograd kernel, which would cost more."""
        try:
            if needs_gradient:
                return self._derivative.apply(*args)
            with torch_internals.untracked():
                results = self._kernel(*args)
        except (RuntimeError, TypeError, ValueError) as error:
            self.explain(error, args)
        if self.schema.written:
            torch_internals.bump_versions([args[index] for index in self.schema.written])
        return results

    def explain(
        self, error: Exception, args: Sequence[Any], allows_double: bool = True
    ) -> NoReturn:
        """Raises what the checks find, or else the error of a call that has failed."""
        try:
            self.check(args, allows_double=allows_double)
        except (TypeError, ValueError) as fault:
            raise fault from None
        raise library.typed(error) from None

    def checked_classes(self, args: Sequence[Any], label: str | None = None) -> list[Any]:
        """Makes the checks that only Python can, and returns the arguments with plain flags."""
        schema = self.schema
        check = Checker(label or schema.label, schema.names[self._input])
        args = [p.checked(check, value) for p, value in zip(schema.parameters, args, strict=True)]
        for index in schema.tensors:
            tensor = args[index]
            if not (index == self._scalar_index and tensor is not None and tensor.is_cpu):
                check.on_device_of(args[self._input], schema.names[index], tensor)
        for name, tensor in schema.written_arguments(args):
            check.resolved(name, tensor)
        return args

    def check(
        self, args: Sequence[Any], label: str | None = None, allows_double: bool = True
    ) -> None:
        """Raises what the kernel would, and runs nothing. `label` begins the message."""
        label, names = label or self.schema.label, self.schema.names
        args = self.checked_classes(args, label)
        check_only.run(self.schema.name, label, allows_double, names, *args)

    def checked(self, args: Sequence[Any]) -> Any:
        """The dispatcher's arguments as a named tuple, for a kernel that is written in Python."""
        a = self.schema.Arguments(*args)
        self.check(a, allows_double=False)
        return a

    def is_native(self, args: Sequence[Any]) -> bool:
        """Whether the kernels serve a call, unless the backend has a function of its own for it."""
        for index, value in enumerate(args):
            dtype = value.dtype if isinstance(value, Tensor) else value
            if isinstance(dtype, torch.dtype) and dtype in DOUBLES and index != self._scalar_index:
                return False
        return library.has_kernels(args[self._input].device)

    def replacement(self, args: Sequence[Any]) -> Callable[..., Any] | None:
        """The function that serves a call, or None if the kernels do."""
        name = self.schema.base_name
        if torch_internals.is_exporting_to_onnx() and not self.schema.written:
            return backends.for_onnx(name)
        return backends.chosen(name) or (None if self.is_native(args) else backends.reference(name))

    def _dispatch(self, args: Sequence[Any], return_final_state: Any) -> Any:
        """Serves any call: a compiled or transformed one, another backend's, or a bad one."""
        schema = self.schema
        args = self.checked_classes(args)
        Checker(schema.label).flags(return_final_state=return_final_state)
        if schema.written and not backends.differentiates_updates():
            writes.refuse_derivatives(schema.label, zip(schema.names, args, strict=True))
            for index in () if is_compiling() else schema.states:
                refuse_replay(schema.label, args[index])
        function = self.replacement(args)
        if function is not None:
            check_only.run(schema.name, schema.label, True, schema.names, *args)
            return self._call_backend(function, args, return_final_state)
        if is_compiling():
            results = schema.overload(*args)
        else:
            try:
                results = schema.overload(*args)
            except (RuntimeError, TypeError, ValueError) as error:
                self.explain(error, args)
        return results if return_final_state else results[0]

    def _call_backend(
        self, function: Callable[..., Any], args: Sequence[Any], return_final_state: Any
    ) -> Any:
        """The function has the public one's parameters. It may return what the schema writes."""
        schema = self.schema
        named = {"return_final_state": bool(return_final_state), "out": None}
        for name, value in zip(schema.names, args, strict=True):
            named[name] = self._modes[name][value] if name in self._modes else value
        positional, keywords = backends.parameters_of(schema.base_name)
        written = schema.written_arguments(args)
        # Outside that mode torch would write a tensor that was made in it, and then raise.
        is_inference = not is_compiling() and any(t.is_inference() for _, t in written)
        with torch.inference_mode() if is_inference else nullcontext():
            results = library.call(
                function, *[named[name] for name in positional], **{k: named[k] for k in keywords}
            )
            for name, tensor in written:
                if name not in positional + keywords:
                    tensor.copy_(results)
        return results


_Parameters = ParamSpec("_Parameters")
_Results_co = TypeVar("_Results_co", covariant=True)


class Scan(Protocol[_Parameters, _Results_co]):
    """The type of a function whose result depends on `return_final_state`."""

    __name__: str

    @overload
    def __call__(  # type: ignore[overload-overlap]
        self, *args: Any, return_final_state: Literal[True], **options: Any
    ) -> _Results_co: ...
    @overload
    def __call__(
        self, *args: Any, return_final_state: Literal[False], **options: Any
    ) -> Tensor: ...
    @overload
    def __call__(self, *args: Any, return_final_state: bool, **options: Any) -> Any: ...
    @overload
    def __call__(self, *args: _Parameters.args, **options: _Parameters.kwargs) -> Tensor: ...


def scan_function(function: Callable[_Parameters, Any]) -> Scan[_Parameters, tuple[Tensor, Tensor]]:
    """Gives a function that type. It changes nothing at run time."""
    return cast(Scan[_Parameters, tuple[Tensor, Tensor]], function)


def scan_with_four_states(
    function: Callable[_Parameters, Any],
) -> Scan[_Parameters, tuple[Tensor, Tensor, Tensor, Tensor, Tensor]]:
    """The same for Mamba-3."""
    return cast(Scan[_Parameters, tuple[Tensor, Tensor, Tensor, Tensor, Tensor]], function)
