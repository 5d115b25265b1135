"""The cases of the hybrid operators, beside eager and compiled PyTorch."""

import functools
import types
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass
from typing import Any

import timing
import torch
import torch.nn.functional as F
from harness import BOTH, FORWARD, OURS, Case, Trial
from torch import Tensor
from torch.nn.attention import SDPBackend, sdpa_kernel

from ssm_cuda import _testing, hybrid
from ssm_cuda.hybrid import reference

Function = Callable[..., Any]
EAGER, COMPILED = "torch", "torch.compile"
SHARE, VENDOR_RATIO = 0.85, 0.95


@dataclass
class Problem:
    """The first batch row is checked. Only the first `learnt` inputs get gradients."""

    shapes: Sequence[tuple[int, ...]]
    ours: Function
    exact: Function
    peers: dict[str, Function]
    learnt: int = 0
    is_random: bool = False  # The peers then draw other numbers.


def _listed(results: Any) -> list[Tensor]:
    return [results] if torch.is_tensor(results) else list(results)


def _both(
    function: Function, inputs: list[Tensor], learnt: int, incoming: list[Tensor]
) -> list[Tensor]:
    leaves = [x.detach().requires_grad_() for x in inputs[:learnt]]
    outputs = _listed(function(*leaves, *inputs[learnt:]))
    return [*outputs, *torch.autograd.grad(outputs, leaves, incoming)]


def _trials(problem: Problem, device: str) -> Iterator[Trial]:
    torch.manual_seed(0)
    dtype = torch.bfloat16 if device == "cuda" else torch.float32
    inputs = [torch.randn(shape, device=device, dtype=dtype) for shape in problem.shapes]
    incoming = [torch.randn_like(y) for y in _listed(problem.ours(*inputs))]
    first, first_incoming = ([x[:1].double() for x in each] for each in (inputs, incoming))
    exact = _listed(problem.exact(*first))
    if problem.learnt:
        exact = _both(problem.exact, first, problem.learnt, first_incoming)

    def errors(call: Function) -> dict[str, tuple[float, float]]:
        names = ["y"] * len(incoming) + ["gradient"] * problem.learnt
        return {
            f"{name} {i}": (
                _testing.relative_error(result[:1].detach(), wide.detach()),
                _testing.bound(name, inputs[0]),
            )
            for i, (name, result, wide) in enumerate(
                zip(names, _listed(call()), exact, strict=False)
            )
        }

    for name, function in ({OURS: problem.ours} | problem.peers).items():
        calls = {FORWARD: functools.partial(function, *inputs)}
        if problem.learnt:
            calls[BOTH] = functools.partial(_both, function, inputs, problem.learnt, incoming)
        for direction, call in calls.items():
            yield Trial(
                name, direction, call, functools.partial(errors, call),
                may_be_wrong=problem.is_random and name != OURS, shown_only=name == COMPILED,
            )  # fmt: skip


def _case(
    name: str,
    problem: Problem,
    elements: tuple[int, int] | None,
    device: str = "cuda",
    **goals: Any,
) -> Case:
    """`elements` are those that each direction must read or write."""

    def floor_us(direction: str) -> float:
        assert elements is not None
        return timing.floor_time(
            device, elements[direction == BOTH] * (2 if device == "cuda" else 4)
        )

    words = ", ".join(map(str, problem.shapes))
    trials = functools.partial(_trials, problem, device)
    return Case(f"hybrid-{name}", device, words, floor_us if elements else None, trials, **goals)


def _eager_and_compiled(function: Function) -> dict[str, Function]:
    """Each gets code of its own, as torch.compile keeps only a few graphs for one function."""
    own = types.FunctionType(function.__code__.replace(), function.__globals__)
    return {EAGER: function, COMPILED: torch.compile(own, dynamic=False)}


def _torch_halves(x: Tensor) -> Tensor:
    a, b = x.chunk(2, -1)
    return F.silu(a) * b


def _torch_rope(q: Tensor, k: Tensor, cos: Tensor, sin: Tensor) -> list[Tensor]:
    halves = [x.chunk(2, 3) for x in (q, k)]
    turned = [torch.cat([-second, first], 3) for first, second in halves]
    return [
        x * cos[:, None] + other * sin[:, None] for x, other in zip((q, k), turned, strict=True)
    ]


def _merge(parts: Tensor, lse: Tensor) -> Tensor:
    return hybrid.splitk_reduce(parts, lse, torch.empty_like(parts[:, :, 0]), 0)


def _torch_merge(parts: Tensor, lse: Tensor) -> Tensor:
    weights = (lse.float() * 0.6931471805599453).softmax(2).to(parts.dtype)
    return (weights[:, :, None] @ parts)[:, :, 0]


def _fused_cases() -> Iterator[Case]:
    goals: dict[str, Any] = {
        "shares": {FORWARD: SHARE, BOTH: SHARE},
        "targets": {FORWARD: 1, BOTH: 1},
    }
    rows, width = 8192, 14336
    size, peers = rows * width, _eager_and_compiled(_torch_halves)
    halves = Problem([(rows, 2 * width)], hybrid.silu_and_mul, reference.silu_and_mul, peers, 1)
    yield _case("silu-and-mul", halves, (3 * size, 8 * size), **goals)
    peers = _eager_and_compiled(lambda a, b: F.silu(a) * b)
    pair = Problem([(rows, width)] * 2, hybrid.get_swiglu(), reference.swiglu, peers, 2)
    yield _case("swiglu", pair, (3 * size, 8 * size), **goals)

    shapes = [(8, 32, 4096, 128), (8, 8, 4096, 128), *[(1, 4096, 128)] * 2]
    size, peers = 8 * 40 * 4096 * 128, _eager_and_compiled(_torch_rope)
    rope = Problem(shapes, hybrid.apply_rope_base, reference.rope, peers, 2)
    yield _case("rope", rope, (2 * size, 4 * size), **goals)

    for width in (49, 197, 256, 4096, 32768, 50257, 500001):
        rows = 2**27 // width
        peers = _eager_and_compiled(lambda x: x.softmax(-1))
        softmax = Problem([(rows, width)], hybrid.softmax, reference.softmax, peers, 1)
        yield _case(f"softmax-{width}", softmax, (2 * rows * width, 5 * rows * width), **goals)

    ours, exact = (functools.partial(f, seed=1, p=0.1) for f in (hybrid.dropout, reference.dropout))
    peers = _eager_and_compiled(lambda x: F.dropout(x, 0.1))
    yield _case(
        "dropout", Problem([(2**15, 2**12)], ours, exact, peers, 1, True), (2**28, 2**29), **goals
    )

    shapes = [(128, 128, 16, 512), (128, 128, 16)]
    merge = Problem(shapes, _merge, reference.splitk_reduce, _eager_and_compiled(_torch_merge))
    yield _case("splitk-reduce", merge, (128 * 128 * (17 * 512 + 16), 0), **goals)
    halves = Problem(
        [(1024, 8192)], hybrid.silu_and_mul, reference.silu_and_mul, {EAGER: _torch_halves}, 1
    )
    yield _case("silu-and-mul-cpu", halves, (3 * 2**22, 8 * 2**22), "cpu")


def _torch_latent(q: Tensor, qpe: Tensor, kv: Tensor, kpe: Tensor) -> Tensor:
    scores = torch.baddbmm(qpe @ kpe.mT, q, kv.mT) * (q.shape[2] + qpe.shape[2]) ** -0.5
    return scores.softmax(2) @ kv


def _decoding_cases() -> Iterator[Case]:
    attention: dict[str, Function] = {
        EAGER: functools.partial(F.scaled_dot_product_attention, enable_gqa=True)
    }
    for suffix, length, device in (("", 65536, "cuda"), ("-cpu", 8192, "cpu")):
        shapes = [(1, 32, 1, 128), *[(1, 8, length, 128)] * 2]
        problem = Problem(shapes, hybrid.fmha_decode, reference.fmha_decode, attention)
        shares = {FORWARD: 1 / 2} if device == "cuda" else {}
        yield _case(
            f"fmha-decode{suffix}", problem, (2 * 8 * length * 128, 0), device, shares=shares
        )
    latent = [(16, 16, 512), (16, 16, 64), (16, 8192, 512), (16, 8192, 64)]
    for name in ("mla_decoding", "mla_decoding_split_kv"):
        problem = Problem(
            latent, getattr(hybrid, name), getattr(reference, name), {EAGER: _torch_latent}
        )
        yield _case(name.replace("_", "-"), problem, (16 * 8192 * 576, 0), shares={FORWARD: 1 / 3})


def _on_backend(backend: SDPBackend, function: Function) -> Function:
    def call(*inputs: Tensor) -> Any:
        with sdpa_kernel(backend):
            return function(*inputs)

    return call


def _torch_mla(q: Tensor, k: Tensor, v: Tensor, qpe: Tensor, kpe: Tensor, pad: int = 0) -> Tensor:
    q, k = torch.cat([q, qpe], 3), torch.cat([k, kpe.expand_as(qpe)], 3)
    out = F.scaled_dot_product_attention(q, k, F.pad(v, (0, pad)) if pad else v, is_causal=True)
    return out[..., : v.shape[3]]


def _vendor_cases() -> Iterator[Case]:
    goals: dict[str, Any] = {
        "targets": {FORWARD: VENDOR_RATIO, BOTH: VENDOR_RATIO},
        "take_turns": True,
    }
    shapes = [(1, 8192, 4096), (1, 4096, 8192)]
    yield _case(
        "matmul", Problem(shapes, hybrid.matmul, torch.bmm, {EAGER: torch.bmm}, 2), None, **goals
    )

    def experts(product: Function) -> Function:
        return lambda *x: product(x[:8], x[8:])

    def loop(group_A: Sequence[Tensor], group_B: Sequence[Tensor]) -> list[Tensor]:
        return [a @ b for a, b in zip(group_A, group_B, strict=True)]

    shapes = [(1, 512 * (i + 1), 2048) for i in range(8)] + [(1, 2048, 4096)] * 8
    grouped = Problem(shapes, experts(hybrid.group_gemm), experts(loop), {EAGER: experts(loop)})
    yield _case("group-gemm", grouped, None, **goals)

    causal = functools.partial(F.scaled_dot_product_attention, is_causal=True)
    peers = {
        "torch cuDNN": _on_backend(SDPBackend.CUDNN_ATTENTION, causal),
        "torch flash": _on_backend(SDPBackend.FLASH_ATTENTION, causal),
    }
    wide, narrow = (8, 16, 4096, 128), (8, 16, 4096, 64)
    yield _case("fmha", Problem([wide] * 3, hybrid.fmha, reference.fmha, peers, 3), None, **goals)
    peers = {
        "torch cuDNN": _on_backend(SDPBackend.CUDNN_ATTENTION, _torch_mla),
        "torch flash": _on_backend(
            SDPBackend.FLASH_ATTENTION, functools.partial(_torch_mla, pad=64)
        ),
    }
    ours, exact = (functools.partial(f, is_causal=True) for f in (hybrid.mla, reference.mla))
    yield _case(
        "mla",
        Problem([*[wide] * 3, narrow, (8, 1, 4096, 64)], ours, exact, peers, 5),
        None,
        **goals,
    )


def cases() -> Iterator[Case]:
    yield from _fused_cases()
    yield from _decoding_cases()
    yield from _vendor_cases()
