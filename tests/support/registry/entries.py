"""What the registry holds for each operator."""

import dataclasses
import inspect
import re
from collections.abc import Callable, Sequence
from typing import NamedTuple

import torch
from torch.utils._pytree import tree_leaves

import ssm_cuda
from ssm_cuda import _testing
from support import Placement, assert_matches_float64, assert_update_matches_float64

WRITTEN = (*_testing.POOLS, "out", "attn_out")
EVERY_DTYPE = tuple(_testing.BOUNDS)
OPERATORS = {}


def tensors_in(args):
    return {name: value for name, value in args.items() if torch.is_tensor(value)}


def floats_in(args):
    return {name: value for name, value in args.items() if _testing.is_floating(value)}


@dataclasses.dataclass(frozen=True, eq=False)
class Sample:
    """A valid call, which can be made on any device, and with other sizes or types.

    Attributes:
        build: Takes `device`, `dtype` and the options, and gives the arguments by name.
        options: Its sizes and other choices.
        plans: The family of `support.plans.PLANS` that it runs with.
        dtypes: The types in which the test of layouts makes it.
        moved: What that test moves, in turn: "all", "inputs", "gradients" or some names.
        inductor: Whether Inductor compiles it too. Its C++ compiler is slow, so few samples ask.
        outputs: The names of its outputs, if they are not the operator's usual ones.
    """

    build: Callable
    options: dict
    label: str = ""
    plans: str = "default"
    dtypes: Sequence = (torch.float32, torch.bfloat16)
    moved: Sequence = ("all",)
    inductor: bool = False
    outputs: Sequence | None = None
    operator: "Operator | None" = None

    def __str__(self):
        return f"{self.operator.name} {self.label}".strip()

    def using(self, **attributes):
        return dataclasses.replace(self, **attributes)

    def but(self, **options):
        words = [f"{name}={value}".replace("torch.", "") for name, value in options.items()]
        label = " ".join([self.label, *words]).strip()
        return self.using(options=self.options | options, label=label)

    def changed(self, label, change):
        """`change` takes the arguments, and gives those that are new or different."""

        def build(**options):
            args = self.build(**options)
            return args | change(args)

        return self.using(build=build, label=f"{self.label} {label}".strip())

    def with_each(self, size, *axes):
        """One sample for each of the axes, in which that axis has the size."""
        return [self.but(**{axis: size}) for axis in axes]

    def arguments(self, device, **options):
        return self.build(device=device, **self.options | options)

    def arguments_for(self, plan, **options):
        if plan.family == "chunk_scan":  # Each of its plans on a GPU is for one type.
            return Placement(plan.device, plan.dtype or torch.float32)(
                self.arguments("cpu", **options)
            )
        return self.arguments(plan.device, **options)

    def run(self, args, incoming=None, call=None, wanted=None):
        """Gives the results by name, and the incoming gradients, which by default are random.

        The results are the outputs, copies of the written arguments, and the gradients of the
        `wanted` arguments (by default all), as "dx" and so on.
        """
        call = call or self.operator.entry_point("function")
        written = {name: args[name].clone() for name in WRITTEN if name in args}
        if wanted is None:
            wanted = () if written else floats_in(args)
        leaves = {name: args[name].detach().requires_grad_() for name in wanted}
        returned = tree_leaves(call(**args | leaves | written))
        outputs = {name: returned[index] for index, name in enumerate(self.outputs)}
        results = {name: output.detach() for name, output in outputs.items()} | written
        if not leaves:
            return results, {}
        if incoming is None:
            generator = torch.Generator(returned[0].device).manual_seed(1)
            incoming = _testing.random_incoming(outputs, generator)
        gradients = torch.autograd.grad(
            [outputs[name] for name in incoming],
            list(leaves.values()),
            [gradient.to(outputs[name].dtype) for name, gradient in incoming.items()],
            materialize_grads=True,
        )
        return results | {f"d{n}": g for n, g in zip(leaves, gradients, strict=True)}, incoming


class Refusal(NamedTuple):
    """Changes that spoil a sample, and the error that they get after the operator's name."""

    sample: Sample
    changes: dict
    error: type
    pattern: str
    reaches_the_operator: bool = True


def bad_values(sample, *rows):
    """Each row has the changes, and the start of the message."""
    return [Refusal(sample, changes, ValueError, re.escape(text)) for changes, text in rows]


def bad_types(sample, *rows):
    """Each row has the changes, and a regular expression for the message."""
    return [Refusal(sample, changes, TypeError, pattern) for changes, pattern in rows]


def bad_python_types(sample, *rows):
    """Like `bad_types`, for what only the function is asked to refuse."""
    return [each._replace(reaches_the_operator=False) for each in bad_types(sample, *rows)]


def _against_the_reference(operator, args, incoming):
    if operator.writes:
        assert_update_matches_float64(operator.function, args)
    else:
        assert_matches_float64(operator.function, operator.reference, args, incoming)


@dataclasses.dataclass(eq=False)
class Operator:
    """All that the contract suite and the random calls know of one operator.

    Attributes:
        name: Its name here, which is also part of the seed of its random calls.
        samples: Small calls, which every test of the contract gets. The first is in float32.
        function: By default, that of `ssm_cuda` with this name.
        registered_name: Its name in `torch.ops.ssm_cuda` and for backends, if that is another.
        schemas: Those of its public overloads, as released. It has none if it is torch's.
        recipe: Takes a `Draw`, and gives the arguments of a random call.
        input: The argument that gives the output its type.
        outputs: The names of the results.
        only_read: The pools that it does not write.
        needed: Arguments with defaults that a call cannot do without.
        layouts_follow: The arguments whose type and order the outputs have. By default, `input`.
        operator_arguments: Turns the function's arguments into those of `torch.ops`.
        comparison: Takes the operator, arguments and incoming gradients, and asserts that the
            results are within their bounds of float64.
        sizes: Options of the samples that one compiled graph must serve.
        long: Options with which the samples keep a GPU busy.
        exports_any_size: Whether one exported graph serves all of `sizes`.
        compiles_exactly: Whether compiled code gives the bits of eager code.
        saves_output: Whether the backward pass reads the output.
        alone_tolerance: How far a gradient that is wanted alone may be from that among all.
        float32_gradient_bound: Of its error for each output, if it is tighter than the usual.
        layouts: Samples to move in memory. By default, the first of `samples`.
        gradients: Samples to take subsets of the gradients of. Likewise.
        mixed_types: Samples whose arguments get other types than the rest. Likewise.
        repeated: Samples with sums that are divided, to repeat bit for bit. Likewise.
        any_threads: Samples whose bits do not depend on the number of threads.
        empty: Samples with an empty axis.
        huge: Samples with an axis beyond 65,535.
        far_apart: Samples whose `moved` tensors are bfloat16 with three rows.
        writing_overloads: A sample for each overload that writes an argument, with no indices.
        refusals: Bad input.
    """

    name: str
    samples: Sequence
    function: Callable | None = None
    registered_name: str | None = None
    schemas: Sequence = ()
    recipe: Callable | None = None
    input: str = "x"
    outputs: Sequence = ("y",)
    only_read: Sequence = ()
    needed: Sequence = ()
    layouts_follow: Sequence | None = None
    operator_arguments: Callable = dict
    comparison: Callable = _against_the_reference
    sizes: Sequence = tuple({"length": length} for length in (63, 64, 257, 5, 32))
    long: dict = dataclasses.field(default_factory=lambda: {"length": 3000})
    exports_any_size: bool = True
    compiles_exactly: bool = True
    saves_output: bool = False
    alone_tolerance: float = 1e-6
    float32_gradient_bound: float | None = None
    layouts: Sequence | None = None
    gradients: Sequence | None = None
    mixed_types: Sequence | None = None
    repeated: Sequence | None = None
    any_threads: Sequence = ()
    empty: Sequence = ()
    huge: Sequence = ()
    far_apart: Sequence = ()
    writing_overloads: Sequence = ()
    refusals: Sequence = ()

    def __post_init__(self):
        self.function = self.function or getattr(ssm_cuda, self.name)
        self.registered_name = self.registered_name or self.name
        if self.layouts_follow is None:
            self.layouts_follow = (self.input,)
        for field in ("layouts", "gradients", "mixed_types", "repeated"):
            if getattr(self, field) is None:
                setattr(self, field, self.samples[:1])
        for field, value in vars(self).items():
            if isinstance(value, list) and value and isinstance(value[0], Sample):
                setattr(self, field, [self._own(sample) for sample in value])
        self.refusals = [each._replace(sample=self._own(each.sample)) for each in self.refusals]

    def _own(self, sample):
        return sample.using(operator=self, outputs=sample.outputs or self.outputs)

    @property
    def is_hybrid(self):
        return self.registered_name.startswith("hybrid_")

    @property
    def name_in_errors(self):
        return self.registered_name.removeprefix("hybrid_")

    @property
    def reference(self):
        module = ssm_cuda.hybrid.reference if self.is_hybrid else ssm_cuda.reference
        return getattr(module, self.name_in_errors)

    @property
    def writes(self):
        """Whether every call writes an argument. Such an operator has no derivative."""
        return bool(self.schemas) and "!" in self.schemas[0]

    def overload(self, args):
        overloads = getattr(torch.ops.ssm_cuda, self.registered_name)
        return overloads.out if "out" in args else overloads.default

    def entry_point(self, kind, wrap=lambda function: function):
        """The "function" or the "operator", which here both take the function's arguments and
        return every output. `wrap`, such as `torch.compile`, is applied to what a user calls."""
        if kind == "function":
            function = wrap(self.function)
            has_flag = "return_final_state" in inspect.signature(self.function).parameters
            flag = {"return_final_state": True} if has_flag else {}
            return lambda **args: function(**args, **flag)
        overloads = getattr(torch.ops.ssm_cuda, self.registered_name)

        @wrap
        def operator(**args):
            result = (overloads.out if "out" in args else overloads.default)(**args)
            return args.get("out", args.get("attn_out")) if result is None else result

        translate = self.operator_arguments
        return lambda **args: operator(**translate(args))

    def first_result(self, args, call=None):
        """Makes the call. For an operator without a result, this gives the state that it wrote."""
        returned = (call or self.function)(**args)
        return args["state"].detach() if returned is None else tree_leaves(returned)[0]

    def assert_right(self, args, incoming=None):
        self.comparison(self, args, incoming)


def register(name, **attributes):
    OPERATORS[name] = Operator(name, **attributes)
