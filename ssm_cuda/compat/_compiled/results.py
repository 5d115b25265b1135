"""What a stand-in returns to the forward pass of its caller's autograd Function."""

import torch
from torch import Tensor


def as_result(tensor: Tensor) -> Tensor:
    """A new tensor while a compiler traces the call. Inductor drops the copy.

    torch 2.11 gives a compiled Function a gradient of zero for a result that two traced calls
    have returned, as a method that works in place or has nothing to do makes it.
    """
    return tensor.clone() if torch.compiler.is_compiling() else tensor
