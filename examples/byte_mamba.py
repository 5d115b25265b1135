"""A small language model over bytes, made of Mamba blocks on ssm_cuda's kernels."""

import functools
import math
from collections.abc import Iterator
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn

import ssm_cuda

BYTE_VALUES = 256
STATES = 16
HEAD_DIM = 32
CONV_WIDTH = 2  # The usual 4 would give so small a model most of the context that it can use.


class Memory(NamedTuple):
    """All that a block keeps of the text so far. As a pool, it has a row for each slot."""

    recent: Tensor  # (batch, dim, CONV_WIDTH - 1): the convolution's last inputs.
    state: Tensor


class Norm(nn.Module):
    def __init__(self, width: int) -> None:
        super().__init__()
        self.weight = nn.Parameter(torch.ones(width))

    def forward(self, x: Tensor, z: Tensor | None = None) -> Tensor:
        return ssm_cuda.rms_norm(x, self.weight, eps=1e-5, z=z)


class Mamba1(nn.Module):
    """Each channel has its own dt, and each of its states its own rate."""

    def __init__(self, dim: int) -> None:
        super().__init__()
        self.rank, self.state_shape = math.ceil(dim / 32), (dim, STATES)
        self.select = nn.Linear(dim, self.rank + 2 * STATES, bias=False)
        self.to_dt = nn.Linear(self.rank, dim, bias=False)
        self.dt_bias = time_scales(dim)
        self.log_rate = nn.Parameter(torch.arange(1.0, STATES + 1).log().repeat(dim, 1))
        self.D = nn.Parameter(torch.ones(dim))

    def inputs(self, x: Tensor, z: Tensor, time_last: bool) -> tuple[Any, ...]:
        dt, B, C = self.select(x).split([self.rank, STATES, STATES], dim=-1)
        x, dt, B, C, z = (t.mT if time_last else t for t in (x, self.to_dt(dt), B, C, z))
        return x, dt, -self.log_rate.exp(), B, C, self.D, z, self.dt_bias, True

    def forward(self, x: Tensor, z: Tensor, **options: Any) -> tuple[Tensor, Tensor]:
        y, state = ssm_cuda.selective_scan(
            *self.inputs(x, z, True), return_final_state=True, **options
        )
        return y.mT, state

    def prefill(self, state: Tensor, x: Tensor, z: Tensor, **rows: Any) -> Tensor:
        return ssm_cuda.selective_scan_update(state, *self.inputs(x, z, True), **rows).mT

    def step(self, state: Tensor, x: Tensor, z: Tensor, **rows: Any) -> Tensor:
        return ssm_cuda.state_update(state, *self.inputs(x, z, False), **rows)


class Mamba2(nn.Module):
    """The channels of a head share one dt and one rate."""

    def __init__(self, dim: int) -> None:
        super().__init__()
        self.heads = dim // math.gcd(dim, HEAD_DIM)
        self.state_shape = (self.heads, dim // self.heads, STATES)
        self.select = nn.Linear(dim, self.heads + 2 * STATES, bias=False)
        self.dt_bias = time_scales(self.heads)
        self.log_rate = nn.Parameter(torch.linspace(1, 16, self.heads).log())
        self.D = nn.Parameter(torch.ones(self.heads))
        self.norm = Norm(dim)

    def inputs(self, x: Tensor) -> tuple[Any, ...]:
        dt, B, C = self.select(x).split([self.heads, STATES, STATES], dim=-1)
        x, A = x.unflatten(-1, (self.heads, -1)), -self.log_rate.exp()
        return x, dt, A, B[:, :, None], C[:, :, None], self.D, None, self.dt_bias, True

    def forward(self, x: Tensor, z: Tensor, **options: Any) -> tuple[Tensor, Tensor]:
        y, state = ssm_cuda.chunk_scan(*self.inputs(x), return_final_state=True, **options)
        return self.norm(y.flatten(2), z), state

    def prefill(self, state: Tensor, x: Tensor, z: Tensor, **rows: Any) -> Tensor:
        return self.norm(ssm_cuda.chunk_scan_update(state, *self.inputs(x), **rows).flatten(2), z)

    def step(self, state: Tensor, x: Tensor, z: Tensor, **rows: Any) -> Tensor:
        return self.norm(ssm_cuda.state_update(state, *self.inputs(x), **rows).flatten(2), z)


def time_scales(count: int) -> nn.Parameter:
    """Biases of dt, for memories from a byte or two up to some hundreds."""
    return nn.Parameter(torch.logspace(-2.5, -0.5, count).expm1().log())


class Block(nn.Module):
    def __init__(self, width: int, carry_state: bool, mamba2: bool) -> None:
        super().__init__()
        self.dim, self.carry_state = 2 * width, carry_state
        self.norm = Norm(width)
        self.expand = nn.Linear(width, 2 * self.dim, bias=False)
        self.taps = nn.Parameter(torch.rand(CONV_WIDTH, self.dim) - 0.5)
        self.scan = Mamba2(self.dim) if mamba2 else Mamba1(self.dim)
        self.contract = nn.Linear(self.dim, width, bias=False)

    def forward(self, hidden: Tensor, memory: Memory | None) -> tuple[Tensor, Memory]:
        recent, state = memory or (None, None)
        x, z = self.expand(self.norm(hidden)).chunk(2, dim=-1)
        # The kernels read all these transposed views in place.
        x, recent = ssm_cuda.causal_conv1d(
            x.mT, self.taps.T, activation="silu", initial_state=recent, return_final_state=True
        )
        y, state = (
            self.scan(x.mT, z, initial_state=state) if self.carry_state else self.forget(x.mT, z)
        )
        return hidden + self.contract(y), Memory(recent, state)

    def update(self, hidden: Tensor, pool: Memory, prefill: bool, **rows: Any) -> Tensor:
        x, z = self.expand(self.norm(hidden)).chunk(2, dim=-1)
        x = ssm_cuda.causal_conv1d_update(pool.recent, x.mT, self.taps.T, None, "silu", **rows).mT
        scan = self.scan.prefill if prefill else self.scan.step
        y = scan(pool.state, x, z, **rows) if self.carry_state else self.forget(x, z)[0]
        return hidden + self.contract(y)

    def forget(self, x: Tensor, z: Tensor) -> tuple[Tensor, Tensor]:
        """Where every step is a sequence of its own, no state passes from one to the next."""
        return self.scan(x, z, seq_idx=torch.arange(x.shape[1], device=x.device).expand(len(x), -1))


class ByteMamba(nn.Module):
    def __init__(
        self, width: int, layers: int, carry_state: bool = True, mamba2: bool = False
    ) -> None:
        super().__init__()
        self.embed = nn.Embedding(BYTE_VALUES, width)
        self.blocks: Any = nn.ModuleList(Block(width, carry_state, mamba2) for _ in range(layers))
        self.norm = Norm(width)
        self.predict = nn.Linear(width, BYTE_VALUES)

    def forward(
        self, text: Tensor, memories: list[Memory] | None = None
    ) -> tuple[Tensor, list[Memory]]:
        """Logits of each next byte of `text` (batch, length), and the memories to go on from."""
        hidden, updated = self.embed(text), []
        for index, block in enumerate(self.blocks):
            hidden, memory = block(hidden, memories[index] if memories else None)
            updated.append(memory)
        return self.predict(self.norm(hidden)), updated

    @property
    def device(self) -> torch.device:
        return self.predict.weight.device

    def new_pools(self, slots: int) -> list[Memory]:
        zeros = functools.partial(torch.zeros, slots, device=self.device)
        return [
            Memory(zeros(b.dim, CONV_WIDTH - 1), zeros(*b.scan.state_shape)) for b in self.blocks
        ]

    def prefill(self, text: Tensor, pools: list[Memory], **rows: Any) -> Tensor:
        """The logits of whole sequences, in place. `rows` are ssm_cuda's indices and offsets."""
        return self._update(text, pools, True, rows)

    def step(self, text: Tensor, pools: list[Memory], **rows: Any) -> Tensor:
        """The same for one byte of each row, or a few."""
        return self._update(text, pools, False, rows)

    @torch.no_grad()
    def _update(
        self, text: Tensor, pools: list[Memory], prefill: bool, rows: dict[str, Any]
    ) -> Tensor:
        hidden = self.embed(text)
        for block, pool in zip(self.blocks, pools, strict=True):
            hidden = block.update(hidden, pool, prefill, **rows)
        return self.predict(self.norm(hidden))

    def generate(self, prompt: bytes, count: int, temperature: float = 0.7) -> Iterator[int]:
        """One step for each byte. A temperature of zero takes the likeliest."""
        text, pools = torch.tensor([list(prompt)], device=self.device), self.new_pools(1)
        for index in range(count):
            logits = (self.step if index else self.prefill)(text, pools)[:, -1]
            if temperature > 0:
                text = torch.multinomial(torch.softmax(logits / temperature, dim=-1), 1)
            else:
                text = logits.argmax(-1, keepdim=True)
            yield int(text)
