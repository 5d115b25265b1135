"""The ranks that share a sequence, and all that passes between them."""

from typing import Any

import torch
import torch.distributed as dist
import torch.nn.functional as F
from torch import Tensor

from .._core.checks import Checker
from .._core.formulas import are_good_offsets, nan_unless, sequence_numbers
from .._core.operator import Operator
from ._collectives import all_gather_raw
from ._fingerprint import Fingerprint

_ALIGNMENT = 16  # Each rank's message is padded to a multiple of so many bytes.


def _bytes_of(tensor: Tensor) -> Tensor:
    """A single element counts as contiguous with any stride, but `view` wants 1."""
    return tensor.contiguous().as_strided([tensor.numel()], [1]).view(torch.uint8)


def _joined(parts: list[Tensor]) -> Tensor:
    """Joins bytes, which a GPU does three times as fast if it is given them as words."""
    if any(len(part) % 4 or part.storage_offset() % 4 for part in parts):
        return torch.cat(parts)
    return torch.cat([part.view(torch.int32) for part in parts]).view(torch.uint8)


def _all_gather(message: Tensor, size: int, group: Any) -> Tensor:
    return all_gather_raw(message, group)[0].view(size, len(message))


def _can_read(tensor: Tensor) -> bool:
    """Whether the host can read its values without waiting for a device."""
    return tensor.is_cpu


def checked(check: Checker, operator: Operator, *args: Any) -> Any:
    """An operator's arguments as a named tuple. `Ranks` checks the values of the offsets."""
    a = operator.schema.Arguments(*operator.checked_classes(args, check.operator))
    is_readable = a.cu_seqlens is not None and a.cu_seqlens.is_cpu
    local = a._replace(cu_seqlens=torch.zeros_like(a.cu_seqlens)) if is_readable else a
    operator.check(local, check.operator)
    return a


class Ranks:
    """`position`, and the first axis of what is gathered, follow the order of the scan.

    Make one for each call, outside compiled code, which would keep one group's rank and size for
    another. The call's first message carries its fingerprint. Where the host can read that, ranks
    that disagree raise an error. Elsewhere `nan_if_invalid` spoils their results.
    """

    def __init__(self, check: Checker, group: Any, reverse: bool) -> None:
        if not (dist.is_available() and dist.is_initialized()):
            raise RuntimeError(f"{check.operator}: call torch.distributed.init_process_group first")
        if isinstance(group, int) and group == dist.GroupMember.NON_GROUP_MEMBER:
            raise check.invalid("this process is not in group")
        if group is not None and not isinstance(group, dist.ProcessGroup):
            kind = type(group).__name__
            raise TypeError(f"{check.operator}: group must be a ProcessGroup or None, got {kind}")
        self.check, self.group, self.reverse = check, group, reverse
        self.rank, self.size = dist.get_rank(group), dist.get_world_size(group)
        self.position = self.size - 1 - self.rank if reverse else self.rank
        self._unsent: Fingerprint | None = None
        self._is_valid: Tensor | None = None

    def gather(self, *tensors: Tensor) -> list[Tensor]:
        """Every rank's copy of each, in one message. Give wider types first."""
        fingerprint, self._unsent = self._unsent, None
        if fingerprint is None:
            return self._exchange(*tensors)
        numbers, *gathered = self._exchange(fingerprint.numbers, *tensors)
        all_match = fingerprint.all_match(numbers)
        if not _can_read(all_match):
            self._is_valid = all_match
        elif not all_match:
            raise self.check.invalid(fingerprint.explain(self._gather_by_rank))
        return gathered

    def nan_if_invalid(self, tensor: Tensor) -> Tensor:
        """The tensor, or NaN if the ranks disagree or the offsets are bad."""
        if self._unsent is not None:  # The call has had nothing else to send.
            self.gather()
        return tensor if self._is_valid is None else nan_unless(self._is_valid, tensor)

    def _gather_by_rank(self, tensor: Tensor) -> Tensor:
        (gathered,) = self._exchange(tensor)
        return gathered.flip(0) if self.reverse else gathered

    def _exchange(self, *tensors: Tensor) -> list[Tensor]:
        parts = [_bytes_of(tensor) for tensor in tensors]
        sizes = [len(part) for part in parts]
        padding = parts[0].new_zeros(-sum(sizes) % _ALIGNMENT if any(sizes) else _ALIGNMENT)
        message = _joined([*parts, padding]) if parts[1:] or len(padding) else parts[0]
        received = _all_gather(message, self.size, self.group)
        received = received.flip(0) if self.reverse else received
        return [
            part.view(tensor.dtype).unflatten(1, tensor.shape)
            for part, tensor in zip(received[:, : sum(sizes)].split(sizes, 1), tensors, strict=True)
        ]

    def sum(self, tensor: Tensor) -> Tensor:
        total = tensor.clone(memory_format=torch.contiguous_format)
        dist.all_reduce(total, group=self.group)
        return total

    def refuse_second_derivative(self) -> None:
        """Every backward pass calls this first."""
        if torch.is_grad_enabled():
            raise RuntimeError(f"{self.check.operator}: there is no second derivative across ranks")

    def localize(self, a: Any, length: int, return_final_state: bool) -> Any:
        """The arguments, with offsets into the whole sequence turned into this shard's boundaries.

        For states, every sequence keeps a row on every rank, and is empty where it has no steps.
        One more row carries the steps after the last offset, and `final_state` removes it.
        """
        self._unsent = Fingerprint(self.check, a, return_final_state)
        if a.cu_seqlens is None and not _can_read(a.x):
            return a
        # This message has one size in all calls, so it arrives even if the ranks' shapes differ.
        (lengths,) = self.gather(torch.full((1,), length, device=a.x.device))
        if a.cu_seqlens is None:
            return a
        start = (lengths[self.position + 1 :] if self.reverse else lengths[: self.position]).sum()
        if self._is_valid is None:
            self.check.rows(a.x, int(lengths.sum()), cu_seqlens=a.cu_seqlens)
        else:
            self._is_valid = self._is_valid & are_good_offsets(a.cu_seqlens, lengths.sum())
            rising = a.cu_seqlens.cummax(0).values  # torch's segment sums abort on any others.
            a = a._replace(cu_seqlens=rising)
        offsets = a.cu_seqlens - start
        if return_final_state or a.initial_state is not None:
            initial = a.initial_state
            if initial is not None:
                initial = torch.cat([initial, initial.new_zeros(1, *initial.shape[1:])])
            offsets = F.pad(offsets.clamp(0, length), (0, 1), value=length)
            return a._replace(cu_seqlens=offsets, initial_state=initial)
        labels = sequence_numbers(offsets, length)
        return a._replace(cu_seqlens=None, seq_idx=labels[None], initial_state=None)

    def final_state(self, a: Any, state: Tensor) -> Tensor:
        """The state that the call returns. `a` comes from `localize`."""
        return self.nan_if_invalid(state if a.cu_seqlens is None else state[:-1])
