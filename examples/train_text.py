"""Trains a small byte-level Mamba model on a text file, saves it, and prints a sample."""

import argparse
import math
import tempfile
import time
from collections.abc import Iterator, Sequence
from pathlib import Path
from pydoc_data.topics import topics

import torch
import torch.nn.functional as F
from byte_mamba import byte_mamba
from command_line import CHECKPOINT, add_device, positive
from torch import Tensor
from tqdm import tqdm

import ssm_cuda
from ssm_cuda.nn import MambaLMHeadModel

HELD_OUT_SHARE = 0.1
MAX_HELD_OUT_WINDOWS = 512


def parse_arguments(argv: Sequence[str] | None = None) -> argparse.Namespace:
    parser = argparse.ArgumentParser(description=__doc__)
    add = parser.add_argument
    add("file", nargs="?", type=Path, help="default: the documentation that ships with Python")
    add("--encoding", default="utf-8", help="the file's encoding; default: %(default)s")
    add("--output", type=Path, default=CHECKPOINT, help="the model's folder; default: %(default)s")
    add_device(parser)
    add("--steps", type=positive, default=800, help="default: %(default)s")
    add("--batch", type=positive, default=16, help="default: %(default)s")
    add(
        "--length",
        type=positive,
        default=128,
        help="bytes in a training sequence; default: %(default)s",
    )
    add("--width", type=positive, default=128, help="the layers' d_model; default: %(default)s")
    add("--layers", type=positive, default=2, help="default: %(default)s")
    add("--learning-rate", type=float, default=1e-2, help="default: %(default)s")
    add_layer = parser.add_mutually_exclusive_group().add_argument
    add_layer("--mamba2", action="store_true", help="use Mamba-2 layers")
    add_layer("--mamba3", choices=["siso", "mimo"], help="use Mamba-3 layers of this variant")
    add("--bfloat16", action="store_true", help="train under autocast")
    add("--no-state", action="store_true", help="make the scan forget its state at every step")
    add("--prompt", default="The ", help="the text that the sample starts with")
    add("--sample-bytes", type=int, default=400, help="default: %(default)s")
    add("--seed", type=int, default=0)
    options = parser.parse_args(argv)
    if not 0 < options.learning_rate < math.inf:
        parser.error("--learning-rate must be a finite number above 0")
    if not -(2**63) <= options.seed < 2**64:
        parser.error("--seed must fit in 64 bits")
    return options


def read_text(file: Path, encoding: str) -> bytes:
    """The file's text in UTF-8, which is what the model reads and writes."""
    advice = "Name its encoding, as in --encoding utf-16 or --encoding cp1252."
    try:
        text = file.read_text(encoding)
    except OSError as error:
        raise SystemExit(f"cannot read {file}: {error.strerror}") from None
    except LookupError:
        raise SystemExit(f"--encoding {encoding} is not a text encoding") from None
    except UnicodeError as error:
        raise SystemExit(f"{file} is not {encoding} text ({error}). {advice}") from None
    if "\0" in text:
        raise SystemExit(f"{file} is not {encoding} text (it has NUL characters). {advice}")
    return text.removeprefix("\N{BYTE ORDER MARK}").encode()


def load_text(file: Path | None, length: int, encoding: str = "utf-8") -> tuple[Tensor, Tensor]:
    """The bytes to train on, and the held-out ones that follow them."""
    # Some topics repeat others, and the held-out text should be new.
    text = read_text(file, encoding) if file else distinct_paragraphs("\n".join(topics.values()))
    held_out = int(len(text) * HELD_OUT_SHARE)
    if held_out <= length:
        needed = math.ceil((length + 1) / HELD_OUT_SHARE)
        raise SystemExit(f"the text has {len(text)} bytes, and --length {length} needs {needed}")
    data = torch.frombuffer(bytearray(text), dtype=torch.uint8)
    return data[:-held_out], data[-held_out:]


def distinct_paragraphs(text: str) -> bytes:
    return "\n\n".join(dict.fromkeys(text.split("\n\n"))).encode()


def loss_of(model: MambaLMHeadModel, windows: Tensor, options: argparse.Namespace) -> Tensor:
    """The mean cross-entropy of each next byte, in nats."""
    windows = windows.to(options.device).long()
    with torch.autocast(windows.device.type, torch.bfloat16, enabled=options.bfloat16):
        logits = model(windows[:, :-1]).logits
    return F.cross_entropy(logits.flatten(0, 1).float(), windows[:, 1:].flatten())


def new_model(options: argparse.Namespace) -> MambaLMHeadModel:
    torch.manual_seed(options.seed)
    model = byte_mamba(
        options.width, options.layers, not options.no_state, options.mamba2, options.mamba3
    )
    return model.to(options.device)


def train(model: MambaLMHeadModel, data: Tensor, options: argparse.Namespace) -> Iterator[float]:
    """Yields the loss of each step."""
    optimizer = torch.optim.Adam(model.parameters(), options.learning_rate, betas=(0.9, 0.95))
    warmup = options.steps // 20 + 1
    schedule = torch.optim.lr_scheduler.LambdaLR(
        optimizer, lambda step: min((step + 1) / warmup, 1 - step / options.steps)
    )
    windows = data.unfold(0, options.length + 1, 1)
    for _ in range(options.steps):
        loss = loss_of(model, windows[torch.randint(len(windows), (options.batch,))], options)
        optimizer.zero_grad()
        loss.backward()
        torch.nn.utils.clip_grad_norm_(model.parameters(), 1.0)
        optimizer.step()
        schedule.step()
        yield loss.item()


@torch.no_grad()
def evaluate(model: MambaLMHeadModel, data: Tensor, options: argparse.Namespace) -> float:
    windows = data.unfold(0, options.length + 1, options.length)[:MAX_HELD_OUT_WINDOWS]
    batches = windows.split(options.batch)
    return sum(loss_of(model, b, options).item() * len(b) for b in batches) / len(windows)


def check_writable(folder: Path) -> None:
    """It would be too late to find this out after training."""
    existing = next(each for each in (folder, *folder.absolute().parents) if each.exists())
    try:
        tempfile.TemporaryFile(dir=existing).close()
    except OSError as error:
        raise SystemExit(f"cannot save to {folder}: {error.strerror}") from None


def main() -> None:
    options = parse_arguments()
    training, held_out = load_text(options.file, options.length, options.encoding)
    check_writable(options.output)
    model = new_model(options)
    size = sum(parameter.numel() for parameter in model.parameters())
    print(
        f"{size:,} parameters, {len(training):,} bytes of text, "
        f"{ssm_cuda.get_backend()} backend on {options.device}"
    )

    start = time.perf_counter()
    progress = tqdm(train(model, training, options), total=options.steps, unit="step")
    for loss in progress:
        progress.set_postfix(loss=f"{loss:.3f}", refresh=False)
    print(f"trained in {time.perf_counter() - start:.0f} s")
    loss = evaluate(model, held_out, options)
    if not math.isfinite(loss):
        raise SystemExit("training diverged: try a lower --learning-rate")
    print(f"held-out loss: {loss:.3f} nats a byte")
    model.save_pretrained(options.output)
    print(f"saved to {options.output}\n")

    prompt = options.prompt.encode(errors="surrogateescape") or b"\n"
    tokens = torch.tensor([list(prompt)], device=options.device)
    length = len(prompt) + max(options.sample_bytes, 0)
    text = model.generate(tokens, length, top_k=0, temperature=0.7)
    print(bytes(text[0].tolist()).decode(errors="replace"))


if __name__ == "__main__":
    main()
