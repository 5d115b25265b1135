"""What torch.utils.flop_counter counts for every operator."""

import math

import pytest
import torch
from support.registry import OPERATORS, each_sample, has_kernels, has_own_derivative
from support.transforms import calls_of, flops_of
from torch.utils.flop_counter import flop_registry


def of_mamba(args):
    return 3 * args["x"].numel() * args["state" if "state" in args else "A"].shape[-1]


def of_mamba3(args):
    ranks = args["x_weight"].shape[1] if "x_weight" in args else 1
    return (1 + 2 * ranks) * args["x"].numel() * args["B"].shape[-1]


def of_s5(args):
    (modes, features), D = args["B"].shape, args.get("D")
    of_D = D.numel() if D is not None and D.dim() == 2 else 0
    return args["x"].numel() // features * (2 * 2 * modes * features + 4 * modes + of_D)


def of_gamma(args):
    return math.prod(args["u"].shape[:-1]) * sum(args[name].numel() for name in "ABC")


def of_linear_scan(args):
    is_complex = any(torch.is_tensor(value) and value.is_complex() for value in args.values())
    return args["b"].numel() * (1 + 3 * is_complex)


def of_reference(name):
    """torch's own count of the matrix products."""
    return lambda args: flops_of(lambda: OPERATORS[name].reference(**args)) // 2


# The table of docs/operators.md. Any other operator counts nothing.
MULTIPLY_ADDS = {
    "selective_scan": of_mamba,
    "selective_scan_update": of_mamba,
    "chunk_scan": lambda args: 3 * args["x"].numel() * args["B"].shape[3],
    "chunk_scan_update": of_mamba,
    "state_update": of_mamba,
    "chunk_states": lambda args: 2 * args["x"].numel() * args["B"].shape[3],
    "chunk_readout": lambda args: args["x"].numel() * args["C"].shape[3],
    "deferred_update": of_mamba,
    "fold_ring": lambda args: args["count"].numel() * args["state"][0].numel() * 16,
    "mamba2_step": lambda args: args["x"].numel() * 4 + 3 * args["z"].numel() * 32,
    "mamba3_scan": of_mamba3,
    "mamba3_update": of_mamba3,
    "causal_conv1d": lambda args: args["x"].numel() * args["weight"].shape[1],
    "causal_conv1d_update": lambda args: args["x"].numel() * args["weight"].shape[1],
    "linear_scan": of_linear_scan,
    "s5_scan": of_s5,
    "s5_update": of_s5,
    "gamma_scan": of_gamma,
    "gamma_update": of_gamma,
}
DECODERS = [name for name, each in OPERATORS.items() if "_decod" in each.registered_name]
MULTIPLY_ADDS |= {OPERATORS[name].registered_name: of_reference(name) for name in DECODERS}


def expected_flops(sample, args):
    return 2 * MULTIPLY_ADDS.get(sample.operator.registered_name, lambda args: 0)(args)


@each_sample(where=has_kernels)
def test_forward_pass(sample, device):
    args = sample.arguments(device)
    assert flops_of(lambda: sample.run(args, wanted=())) == expected_flops(sample, args)


@each_sample("writing_overloads")
def test_overloads_that_write(sample):
    args, call = sample.arguments("cpu"), sample.operator.entry_point("operator")
    assert flops_of(lambda: call(**args)) == expected_flops(sample, args)


@each_sample(where=lambda operator: has_own_derivative(operator) and operator.name not in DECODERS)
@pytest.mark.one_for_each_operator
def test_both_passes_cost_three_times_as_much(sample, device):
    args = sample.arguments(device)
    assert flops_of(lambda: sample.run(args)) == 3 * expected_flops(sample, args)


@each_sample(where=has_kernels)
@pytest.mark.one_for_each_operator
def test_each_call_of_both_passes_has_a_formula(sample):
    names = {
        name.partition(".")[0] for name in calls_of(lambda: sample.run(sample.arguments("cpu")))
    }
    assert names and all(getattr(torch.ops.ssm_cuda, name) in flop_registry for name in names)
