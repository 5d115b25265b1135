"""The random choices that the calls of every operator are made of."""

import random

import torch

from ssm_cuda import _testing
from support import LAYOUTS

TYPES = list(_testing.BOUNDS)
# The widths of vectors, tiles and chunks.
EDGES = (4, 8, 16, 32, 64, 128, 256, 512, 1024, 2048, 4096, 8192, 16384, 32768)


class Draw(random.Random):
    """One call's choices. A third of the calls are tidy, since only those reach some fast paths:
    they have one type, the usual layouts, and sizes that are mostly multiples of 8."""

    def __init__(self, seed):
        super().__init__(seed)
        self.tidy = self.chance(1 / 3)
        self.dtype = self.choice(TYPES)
        self.mixes_types = not self.tidy and self.chance(0.4)
        self.generator = torch.Generator().manual_seed(self.getrandbits(32))

    def chance(self, probability=0.5):
        return self.random() < probability

    def one_of(self, *values):
        return self.choice(values)

    def size(self, most, least=0):
        if least == 0 and not self.tidy and self.chance(0.02):
            return 0
        if most >= 8 and self.chance(0.9 if self.tidy else 0.4):
            edge = self.choice([edge for edge in EDGES if edge <= most])
            step = self.one_of(0, 0, 8, -8) if self.tidy else self.one_of(-1, 0, 1)
            return max(edge + step, 8 if self.tidy else 1, least)
        return max(round((most + 0.5) ** self.random() - 0.01), least)

    def normal(self, *shape, dtype=None):
        return torch.randn(shape, generator=self.generator).to(dtype or self.dtype)

    def options(self):
        """For the functions of `_testing` that make arguments."""
        return {"dtype": self.dtype, "seed": self.getrandbits(32)}

    def indices(self, values):
        return torch.as_tensor(values).to(self.one_of(torch.int32, torch.int64))

    def cuts(self, length):
        return sorted(self.randint(0, length) for _ in range(self.one_of(0, 1, 2, 5, 20)))

    def seq_idx(self, batch, length):
        """Values come back, and some are negative."""
        rows = torch.zeros(batch, length, dtype=torch.int64)
        for row in rows:
            for cut in self.cuts(length):
                row[cut:] = self.randint(-1, 2)
        return self.indices(rows)

    def packing(self, batch, length, kinds=("seq_idx", "cu_seqlens")):
        """The batch, the rows of the state, and the arguments that say so."""
        kind = self.one_of(None, *kinds)
        if kind == "cu_seqlens":
            offsets = [0, *self.cuts(length), length]
            if offsets[2:] and self.one_of(False, False, True):
                offsets.pop()  # Padding follows the last sequence.
            return 1, len(offsets) - 1, {kind: self.indices(offsets)}
        return batch, batch, {kind: self.seq_idx(batch, length)} if kind else {}

    def slots(self, rows, tokens=None):
        """The size of a pool, and arguments that route so many rows through it."""
        count = rows * (1 + (tokens or 1)) + self.randint(0, 2)
        pad = self.one_of(-1, -1, -7, count + 3)

        def indices(values):
            return self.indices([pad if self.chance(0.15) else value for value in values])

        args, free = {"pad_index": pad}, list(range(count))
        if self.chance(0.7):
            self.shuffle(free)
            args["state_indices"] = indices(free[:rows])
        if self.chance(0.4):
            shape = (rows, tokens) if tokens and self.chance() else (rows,)
            args["dst_indices"] = indices(free[rows:][: torch.Size(shape).numel()]).view(shape)
        return count, args

    def checkpoints(self, count, args, rows, length):
        """For a call with one target a row: the size of a larger pool, and perhaps checkpoints."""
        if self.chance(0.6):
            return count, {}
        lengths = args["cu_seqlens"].diff().tolist() if "cu_seqlens" in args else [length] * rows
        offsets = [self.one_of(0, most, *[self.randint(0, most)] * 3) for most in lengths]
        pad = args["pad_index"]
        free = [slot for slot in range(count, count + rows + 1) if slot != pad]
        slots = [pad if self.chance(0.1) else slot for slot in self.sample(free, rows)]
        named = {"checkpoint_offsets": offsets, "checkpoint_indices": slots}
        return count + rows + 1, {name: self.indices(values) for name, values in named.items()}

    def some_of(self, args, *optional):
        return {k: v for k, v in args.items() if k not in optional or self.chance(0.65)}

    def retyped(self, args):
        def retype(value):
            if not (torch.is_tensor(value) and value.is_floating_point()):
                return value
            return value.to(self.choice(TYPES)) if self.chance(0.4) else value

        return {k: retype(v) for k, v in args.items()} if self.mixes_types else args

    def placed(self, tensor, device, may_expand=True):
        """On the device, with other strides and another alignment."""
        tensor = tensor.to(device)
        if tensor.dim() == 0 or self.chance(0.9 if self.tidy else 0.35):
            return tensor
        if tensor.dtype == torch.bool:
            return tensor.repeat_interleave(2)[::2]
        if self.tidy:
            return LAYOUTS[self.one_of("padded", "swapped", "swapped and padded")](tensor)
        if may_expand and tensor.numel() > 0 and self.chance(0.1):
            return tensor.narrow(self.randrange(tensor.dim()), 0, 1).expand(tensor.shape)
        order = list(range(tensor.dim()))
        if self.chance(0.25):
            self.shuffle(order)
        moved = LAYOUTS[self.choice(list(LAYOUTS))](tensor.permute(order).contiguous())
        return moved.permute([order.index(axis) for axis in range(tensor.dim())])
