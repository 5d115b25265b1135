"""Serves requests of different lengths from one small pool of states, as they come and go.

Every request starts with the same prefix. The first prefill keeps the state after it in a slot of
its own, and later requests start from that slot. The decoding batch has a fixed size, with the slot
-1 in its idle rows, so on a GPU it is one CUDA graph. At the end, each answer is compared with the
one that its request gets alone.
"""

import argparse
import itertools
import math
from collections import deque
from dataclasses import dataclass, field
from typing import Any

import torch
import train_text
from torch import Tensor

from ssm_cuda.nn import MambaLMHeadModel

SLOTS = 3
IDLE = -1
PREFIX_SLOT = SLOTS
PREFIX = b"From the manual of Python. "
PROMPTS = [b"The ", b"A class definition is ", b"If", b"When an exception ", b"x", b"The value of "]

# Each layer has a (conv_state, ssm_state), with one slot for each sequence that it can hold.
Pools = dict[int, tuple[Tensor, Tensor]]


@dataclass
class Request:
    prompt: bytes
    answer_length: int
    answer: bytearray = field(default_factory=bytearray)


@torch.no_grad()
def step(model: MambaLMHeadModel, text: Tensor, pools: Pools, **slot_arguments: Any) -> Tensor:
    """Returns the logits after the states in the pools, and updates those.

    `slot_arguments` are keywords of a layer's `step`, such as `state_indices`.
    """
    hidden = model.backbone.embedding(text)
    for index, block in enumerate(model.backbone.layers):
        hidden = hidden + block.mixer.step(block.norm(hidden), *pools[index], **slot_arguments)[0]
    return model.lm_head(model.backbone.norm_f(hidden))


class Server:
    def __init__(self, model: MambaLMHeadModel) -> None:
        self.model, self.device = model, model.lm_head.weight.device
        self.pools = model.allocate_inference_cache(SLOTS + 1, max_seqlen=0)
        self.has_prefix = False
        # A graph reads and writes fixed addresses, so each step's inputs are copied into these.
        self.slots, self.last_bytes = self.tensor([IDLE] * SLOTS), self.tensor([0] * SLOTS)
        self.next_bytes = self.decode_slots()  # With idle rows, this only warms up.
        self.graph = torch.cuda.CUDAGraph() if self.device.type == "cuda" else None
        if self.graph is not None:
            with torch.cuda.graph(self.graph):
                self.next_bytes = self.decode_slots()

    def tensor(self, values: object) -> Tensor:
        return torch.tensor(values, device=self.device)

    def prefill(self, prompts: dict[int, bytes]) -> dict[int, int]:
        """Runs the prompts as one packed row, and returns the next byte of each slot."""
        rows = len(prompts)
        if self.has_prefix:
            texts = list(prompts.values())
            start: dict[str, Any] = {
                "state_indices": [PREFIX_SLOT] * rows,
                "dst_indices": list(prompts),
            }
        else:
            texts = [PREFIX + prompt for prompt in prompts.values()]
            start = {
                "state_indices": list(prompts),
                "has_initial_state": [False] * rows,
                # The first row also leaves its state after the prefix in that slot.
                "checkpoint_offsets": [len(PREFIX)] + [0] * (rows - 1),
                "checkpoint_indices": [PREFIX_SLOT] * rows,
            }
        self.has_prefix = True
        offsets = self.tensor([0, *itertools.accumulate(map(len, texts))])
        keywords = {name: self.tensor(values) for name, values in start.items()}
        text = self.tensor([list(b"".join(texts))])
        logits = step(self.model, text, self.pools, cu_seqlens=offsets, **keywords)
        return dict(zip(prompts, logits[0, offsets[1:] - 1].argmax(-1).tolist(), strict=True))

    def decode_slots(self) -> Tensor:
        logits = step(self.model, self.last_bytes[:, None], self.pools, state_indices=self.slots)
        return logits[:, 0].argmax(-1)

    def decode(self, last_bytes: dict[int, int]) -> dict[int, int]:
        """Returns the next byte of each of these slots."""
        idle = SLOTS - len(last_bytes)
        self.slots.copy_(torch.tensor([*last_bytes, *[IDLE] * idle]))
        self.last_bytes.copy_(torch.tensor([*last_bytes.values(), *[0] * idle]))
        if self.graph is None:
            self.next_bytes = self.decode_slots()
        else:
            self.graph.replay()
        return dict(zip(last_bytes, self.next_bytes.tolist(), strict=False))


def serve(model: MambaLMHeadModel, requests: list[Request]) -> None:
    server, waiting = Server(model), deque(requests)
    running: dict[int, Request] = {}  # The keys are slots.
    while waiting or running:
        free = [slot for slot in range(SLOTS) if slot not in running]
        joining = {slot: waiting.popleft() for slot in free[: len(waiting)]}
        if joining:
            next_bytes = server.prefill({slot: each.prompt for slot, each in joining.items()})
            running |= joining
        else:
            next_bytes = server.decode({slot: each.answer[-1] for slot, each in running.items()})
        for slot, byte in next_bytes.items():
            running[slot].answer.append(byte)
            if len(running[slot].answer) == running[slot].answer_length:
                del running[slot]


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.epilog = "It first trains a model, and takes the options of train_text.py."
    options = train_text.parse_arguments(["--steps", "150", *parser.parse_known_args()[1]])
    if options.mamba3:
        parser.error("--mamba3 cannot keep the shared prefix's state inside a prefill")
    model = train_text.new_model(options)
    data, _ = train_text.load_text(options.file, options.length, options.encoding)
    print(f"training for {options.steps} steps")
    *_, loss = train_text.train(model, data, options)
    if not math.isfinite(loss):
        raise SystemExit("training diverged: try a lower --learning-rate")
    print(f"loss {loss:.2f}\n")

    requests = [Request(prompt, 12 + 9 * (i * 3 % 5)) for i, prompt in enumerate(PROMPTS)]
    serve(model, requests)
    for request in requests:
        text = PREFIX + request.prompt
        prompt = torch.tensor([list(text)], device=options.device)
        alone = model.generate(prompt, len(text) + request.answer_length)[0].tolist()
        verdict = "same as alone" if text + request.answer == bytes(alone) else "DIFFERS"
        answer = request.answer.decode(errors="replace")
        print(f"{verdict:<14} {request.prompt.decode()!r} -> {answer!r}")


if __name__ == "__main__":
    main()
