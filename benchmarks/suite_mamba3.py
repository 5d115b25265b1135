"""Defines the cases of Mamba-3's scan, step and layer.

On a GPU the baseline is mamba_ssm's SISO. On the CPU it is our Mamba-2 operator of the same shape.
"""

import copy
import functools
import math
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from typing import Any

import baselines
import differentiable
import suite_chunk_scan
import suite_models
import suite_state_update
import timing
import torch
import torch.nn.functional as F
from harness import Case, Errors, Trial, dtype_for, dtype_name, errors_of
from results import BOTH, FORWARD, OURS
from torch import Tensor, nn

import ssm_cuda
import ssm_cuda.nn
from ssm_cuda import _testing
from ssm_cuda._testing import Arguments, Results

Shape = tuple[int, int, int, int, int]  # batch, length, H, P, N

CHECKED_HEADS = 8
WEIGHTS = ("x_weight", "z_weight", "y_weight")
# Each of these is named with its gradient.
HEAD_AXES = {
    prefix + name: axis
    for names, axis in (
        (("x", "z", "y", "dt", "A", "trap"), 2),
        (("D", "dt_bias", "B_bias", "C_bias", *WEIGHTS), 0),
    )
    for name in names
    for prefix in ("", "d")
}
HAVE_CHANNELS = [prefix + name for name in ("x", "z", "y", *WEIGHTS) for prefix in ("", "d")]


def _as_mamba_ssm_takes_them(args: Arguments) -> Arguments:
    """Its functions take dt and the decay's logarithm in float32, and leave them to the layer."""
    dt = F.softplus(args["dt"] + args["dt_bias"])
    others = {name: value for name, value in args.items() if name != "dt_bias"}
    log_decay = -F.softplus(args["A"].float()) * dt
    return others | {"dt": dt, "dt_softplus": False, "A": log_decay, "A_form": "log_decay"}


def _in_its_order(args: Arguments) -> tuple[Tensor, ...]:
    """Gives the arguments of mamba_ssm's scan or step. The scan has time last in dt, A and trap."""
    x, rate = args["x"], args["rate"]
    by_head = [args[name].movedim(-1, 1) for name in ("A", "dt", "trap")]
    rates = rate.unsqueeze(-2).expand(*x.shape[:-1], rate.shape[-1])
    biases = args["C_bias"], args["B_bias"]
    return args["C"], args["B"], x, *by_head, *biases, rates, args["D"], args["z"]


@dataclass(frozen=True)
class Problem:
    shape: Shape
    ranks: int | None
    device: str

    def inputs(self) -> tuple[Arguments, Tensor]:
        """The arguments, and the output gradient."""
        place: dict[str, Any] = {"dtype": dtype_for(self.device), "device": self.device}
        make = functools.partial(
            _testing.mamba3_scan_arguments, *self.shape, ranks=self.ranks, **place
        )
        args = {name: value for name, value in make().items() if name not in _testing.POOL_OF}
        return _as_mamba_ssm_takes_them(args) if self.device == "cuda" else args, make(seed=2)["x"]

    def sample(self, tensors: dict[str, Any]) -> dict[str, Any]:
        """The first and last channel of a few heads, as the reference is too slow for a whole case.

        If only these get an output gradient, they give every gradient.
        """
        heads, head_dim = self.shape[2:4]
        some_heads = slice(None, None, max((heads - 1) // (CHECKED_HEADS - 1), 1))

        def part(name: str, tensor: Any) -> Any:
            if name in HEAD_AXES:
                tensor = tensor[(*[slice(None)] * HEAD_AXES[name], some_heads)]
            return tensor[..., :: head_dim - 1] if name in HAVE_CHANNELS else tensor

        return {name: part(name, tensor) for name, tensor in tensors.items()}

    def errors(self, results: Results) -> Errors:
        reference = ssm_cuda.reference.mamba3_scan
        return differentiable.sampled_errors(self, results, reference, dtype_for(self.device))


def _scan_trials(problem: Problem) -> Iterator[Trial]:
    yield from differentiable.sampled_trials(OURS, ssm_cuda.mamba3_scan, problem)
    if problem.device == "cpu":
        same = suite_chunk_scan.Problem((*problem.shape, 1), "cpu", torch.float32, gated=True)
        yield from differentiable.sampled_trials("chunk_scan", ssm_cuda.chunk_scan, same)
    elif not problem.ranks and (
        module := baselines.mamba_ssm("ops.triton.mamba3.mamba3_siso_combined")
    ):

        def scan(**args: Any) -> Any:
            return module.mamba3_siso_combined(*_in_its_order(args))

        for trial in differentiable.sampled_trials("mamba_ssm", scan, problem):
            # The error in its gradient of the rates grows with the length.
            trial.known_faults = ("drate",)
            yield trial


def _variant(ranks: int | None) -> str:
    return f"R = {ranks}" if ranks else "SISO"


def _case(
    name: str,
    device: str,
    description: str,
    trials: Callable[[], Iterator[Trial]],
    roofline: Callable[[str], float] | None = None,
) -> Case:
    """The CPU's cases compare the work of two of our operators, so they take one thread."""
    if device == "cuda":
        return Case(name, device, description, trials, roofline)
    description += ", threads = 1"
    return Case(name, device, description, trials, roofline, 1, is_overhead=True, interleave=True)


def _scan_case(name: str, shape: Shape, ranks: int | None = None, device: str = "cuda") -> Case:
    batch, length, heads, head_dim, states = shape
    token_bytes = dtype_for(device).itemsize * batch * length
    outputs = token_bytes * heads * head_dim
    inputs = 2 * outputs + token_bytes * (3 * heads + 2 * (ranks or 1) * states + states // 4)
    roofline = timing.memory_roofline(device, inputs + outputs, 3 * inputs + 2 * outputs)
    description = f"{shape[:4]}, N = {states}, {_variant(ranks)}, {dtype_name(dtype_for(device))}"
    trials = functools.partial(_scan_trials, Problem(shape, ranks, device))
    return _case(name, device, description, trials, roofline)


def _step_errors(args: Arguments, results: Results) -> Errors:
    """It checks the first and the last row."""
    by_row = (*_testing.POOLS, *_testing.MAMBA3_ACTIVATIONS)
    wide = _testing.in_float64({k: v[[0, -1]] if k in by_row else v for k, v in args.items()})
    exact = {"y": ssm_cuda.reference.mamba3_update(**wide), "state": wide["state"]}
    return errors_of({name: value[[0, -1]] for name, value in results.items()}, exact)


def _step_trials(
    batch: int, shape: tuple[int, ...], ranks: int | None, device: str
) -> Iterator[Trial]:
    """Each trial is checked first, while its pools are still those that `make` gives."""
    place: dict[str, Any] = {"dtype": dtype_for(device), "device": device}

    def make() -> Arguments:
        """As in the layer's cache, the last B and x have the type of the activations."""
        args = _testing.mamba3_update_arguments(batch, *shape, ranks=ranks, **place)
        args |= {name: args[name].to(place["dtype"]) for name in ("B_state", "x_state")}
        return _as_mamba_ssm_takes_them(args) if device == "cuda" else args

    ours = make()
    call = functools.partial(ssm_cuda.mamba3_update, **ours)
    yield Trial(
        OURS, FORWARD, call, lambda: _step_errors(make(), {"y": call(), "state": ours["state"]})
    )
    if device == "cpu":
        same = functools.partial(_testing.state_update_arguments, batch, *shape, **place)
        yield suite_state_update.trial("state_update", ssm_cuda.state_update, same(), same)
    elif not ranks and (module := baselines.mamba_ssm("ops.triton.mamba3.mamba3_siso_step")):
        args = make()
        pools = tuple(args[name] for name in _testing.POOL_OF.values())
        theirs = functools.partial(module.mamba3_siso_step, *_in_its_order(args), pools)

        def errors() -> Errors:
            y, states = theirs()
            return _step_errors(make(), {"y": y, "state": states[1]})

        yield Trial("mamba_ssm", FORWARD, theirs, errors)


def _step_case(name: str, batch: int, ranks: int | None = None, device: str = "cuda") -> Case:
    shape = (64, 64, 128)
    roofline = timing.memory_roofline(device, 2 * torch.float32.itemsize * batch * math.prod(shape))
    description = f"batch {batch}, state {shape} in float32, {_variant(ranks)}"
    trials = functools.partial(_step_trials, batch, shape, ranks, device)
    return _case(name, device, description, trials, roofline)


def _layer_trials(width: int, shape: tuple[int, int], device: str) -> Iterator[Trial]:
    factory: dict[str, Any] = {"device": device, "dtype": dtype_for(device)}
    torch.manual_seed(0)
    inputs = torch.randn(2, *shape, width, **factory)  # These are x and the output gradient.
    short = inputs[:, :1, : suite_models.CHECKED_LENGTH]
    ours = ssm_cuda.nn.Mamba3(width, **factory)

    def exact_results(layer: nn.Module) -> Results:
        layer.load_state_dict(ours.state_dict())
        return suite_models.training_step(layer.double(), *short.double())()

    def trials_of(name: str, layer: nn.Module, candidates: list[Results]) -> Iterator[Trial]:
        def errors() -> Errors:
            results = suite_models.training_step(layer, *short)()
            exact = min(candidates, key=lambda c: _testing.relative_error(results["y"], c["y"]))
            stages = suite_models.ROUNDINGS_IN_A_LAYER
            return suite_models.accumulated_errors(results, exact, stages)

        layer.load_state_dict(ours.state_dict())
        both = suite_models.training_step(layer, *inputs)
        both()  # The baseline's autotuner keeps what is best for the first shape that it sees.
        yield Trial(name, FORWARD, torch.no_grad()(lambda: layer(inputs[0])), errors)
        yield Trial(name, BOTH, both, errors)

    exact = exact_results(copy.deepcopy(ours))
    yield from trials_of(OURS, ours, [exact])
    if device == "cuda" and (module := baselines.mamba_ssm("modules.mamba3")):
        # Its versions differ in the activation of A, and report the same number.
        other = exact_results(ssm_cuda.nn.Mamba3(width, A_activation="softplus", **factory))
        yield from trials_of("mamba_ssm", module.Mamba3(width, **factory), [exact, other])


def _layer_case(name: str, width: int, shape: tuple[int, int], device: str = "cuda") -> Case:
    description = f"one SISO layer of width {width}, {dtype_name(dtype_for(device))}"
    description += f", batch {shape[0]}, length {shape[1]}"
    return _case(name, device, description, functools.partial(_layer_trials, width, shape, device))


def cases() -> Iterator[Case]:
    large = (4, 4096, 64, 64, 128)
    yield _scan_case("mamba3-scan-siso", large)
    yield _scan_case("mamba3-scan-siso-long", (1, 32768, 64, 64, 128))
    yield _scan_case("mamba3-scan-mimo", large, ranks=4)
    for batch in (1, 128):
        yield _step_case(f"mamba3-step-siso-{batch}", batch)
        yield _step_case(f"mamba3-step-mimo-{batch}", batch, ranks=4)
    yield _layer_case("mamba3-layer", 2048, (4, 4096))

    shape = (1, 1024, 64, 64, 128)
    yield _scan_case("mamba3-cpu-scan-siso", shape, device="cpu")
    yield _scan_case("mamba3-cpu-scan-mimo", shape, ranks=4, device="cpu")
    for batch in (1, 32):
        yield _step_case(f"mamba3-cpu-step-siso-{batch}", batch, device="cpu")
        yield _step_case(f"mamba3-cpu-step-mimo-{batch}", batch, ranks=4, device="cpu")
    yield _scan_case("mamba3-cpu-small", (1, 40, 16, 8, 16), ranks=2, device="cpu")
    yield _layer_case("mamba3-cpu-small-layer", 64, (1, 40), device="cpu")
