"""Lazy conjugates and negations, in the operators that write an argument.

torch's own handling assumes that such an operator returns what it writes. With ours it fails an
assertion, or reads outside the stack.
"""

from functools import partial
from typing import Any

import torch
from torch import Tensor
from torch.utils._pytree import tree_leaves, tree_map_only

from . import _library
from ._checks import NATIVE_FLOATS, Checker


def _resolve(operator: Any, *args: Any) -> Any:
    check = Checker(operator.overloadpacket.__name__.removeprefix("hybrid_"), NATIVE_FLOATS)
    for argument, value in zip(operator._schema.arguments, args, strict=False):
        if argument.alias_info is not None and argument.alias_info.is_write:
            for tensor in tree_leaves(value):
                check.required(**{argument.name: tensor})
                check.writable(argument.name, tensor)
    return operator(*tree_map_only(Tensor, lambda t: t.resolve_conj().resolve_neg(), args))


def register() -> None:
    for full_name in torch._C._dispatch_get_all_op_names():
        if full_name.startswith("ssm_cuda::"):
            name, _, overload = full_name.removeprefix("ssm_cuda::").partition(".")
            operator = getattr(getattr(torch.ops.ssm_cuda, name), overload or "default")
            for key in ("Conjugate", "Negative") if operator._schema.is_mutable else ():
                _library.IMPLEMENTATIONS.impl(operator, partial(_resolve, operator), key)
