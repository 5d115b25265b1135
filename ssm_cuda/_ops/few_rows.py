"""A linear layer for the few rows of a decoding step (csrc/cpu/few_rows and csrc/cuda/few_rows).

Such a step is bound by reading the weights, and on some processors torch's products reach less
than half of the memory's speed. On a GPU, ours starts while the previous kernel still runs.
"""

from types import BuiltinFunctionType

import torch
import torch.nn.functional as F
from torch import Tensor
from torch.compiler import is_compiling
from torch.overrides import has_torch_function_variadic

from .._core import backends, library, torch_internals
from .._core.check_only import PLAIN_TENSORS

# With more rows, torch's blocked products are faster. Many processors multiply bfloat16 directly.
MAX_ROWS = {torch.float32: 16, torch.float16: 16, torch.bfloat16: 8}
MAX_GPU_ROWS = dict.fromkeys(MAX_ROWS, 4)
_SMALL_WEIGHT_BYTES = 16 * 2**20  # With a larger weight, cuBLAS is faster from three rows on.
_kernel = torch_internals.without_wrapper(torch.ops.ssm_cuda._linear.default)


def suits_kernel(x: Tensor) -> bool:
    """Whether this is a plain eager call on a few rows, which nothing records or intercepts."""
    if type(x) not in PLAIN_TENSORS or is_compiling() or torch_internals.is_transformed():
        return False
    if torch_internals.count_dispatch_modes() or x.is_nested or x.dim() != 3:
        return False
    batch, length, _ = x.shape
    on_cpu = x.is_cpu
    return (
        batch * length <= (MAX_ROWS if on_cpu else MAX_GPU_ROWS).get(x.dtype, -1)
        and (on_cpu or library.has_kernels(x.device))
        and not torch.is_autocast_enabled("cpu" if on_cpu else "cuda")
        and backends.get_backend() == "native"
    )


def _is_plain_constant(tensor: Tensor) -> bool:
    """A subclass, such as a quantised weight, has its own product. Ours has no gradient."""
    return type(tensor) in PLAIN_TENSORS and not (torch.is_grad_enabled() and tensor.requires_grad)


def _is_small(weight: Tensor) -> bool:
    return weight.numel() * weight.element_size() <= _SMALL_WEIGHT_BYTES


def _is_refusal(error: Exception) -> bool:
    """Whether the arguments were refused before anything ran.

    The dispatcher refuses sparse tensors and the like. The binding's refusals have its label, but
    no type of their own, since newer versions of torch make every C++ exception a RuntimeError.
    """
    return isinstance(error, NotImplementedError) or str(error).startswith("linear: ")


def linear(x: Tensor, weight: Tensor, bias: Tensor | None) -> Tensor:
    """`F.linear`, on our kernel where that suits the call."""
    if (
        suits_kernel(x)
        and _is_plain_constant(x)
        and _is_plain_constant(weight)
        and (x.is_cpu or x.shape[0] * x.shape[1] < 3 or _is_small(weight))
        and (bias is None or (_is_plain_constant(bias) and bias.dtype == x.dtype))
        and type(F.linear) is BuiltinFunctionType  # A library may have replaced it.
        and not has_torch_function_variadic(x, weight, bias)
    ):
        try:
            with torch_internals.untracked():
                y: Tensor = _kernel(x, weight, bias)
            return y
        except (RuntimeError, ValueError) as error:
            if not _is_refusal(error):
                raise library.typed(error) from None
    # torch takes more shapes and layouts, and has the usual errors for the rest.
    return F.linear(x, weight, bias)
