"""Random inputs and comparison with float64, for `ssm-cuda check`, the tests and the benchmarks."""

from ._arguments import (
    ACTIVATIONS,
    Arguments,
    causal_conv1d_arguments,
    chunk_readout_arguments,
    chunk_scan_arguments,
    chunk_states_arguments,
    for_pool,
    rms_norm_arguments,
    selective_scan_arguments,
    state_update_arguments,
)
from ._comparison import (
    BOUNDS,
    Results,
    bound,
    differentiate,
    errors_against_float64,
    in_float64,
    is_floating,
    operand_type,
    relative_error,
    update_errors,
)

__all__ = [
    "ACTIVATIONS",
    "BOUNDS",
    "Arguments",
    "Results",
    "bound",
    "causal_conv1d_arguments",
    "chunk_readout_arguments",
    "chunk_scan_arguments",
    "chunk_states_arguments",
    "differentiate",
    "errors_against_float64",
    "for_pool",
    "in_float64",
    "is_floating",
    "operand_type",
    "relative_error",
    "rms_norm_arguments",
    "selective_scan_arguments",
    "state_update_arguments",
    "update_errors",
]
