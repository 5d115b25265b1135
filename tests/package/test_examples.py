import itertools
import re
import runpy
import sys
from unittest import mock

import pytest
import torch
import train_text
from byte_mamba import byte_mamba
from continuous_batching import step
from generate import BytePrinter
from support import ROOT, assert_close_in_float32
from support.language_models import tiny_model
from support.processes import run_forked

import ssm_cuda

SMALL = ["--width", "32", "--batch", "8", "--length", "40"]


def run_example(name, *options):
    with mock.patch.object(sys, "argv", [name, *map(str, options)]):
        runpy.run_path(ROOT / "examples" / f"{name}.py", run_name="__main__")


def test_commands_train_on_a_file_and_continue_it(tmp_path, device, capsys):
    text = tmp_path / "text.txt"
    text.write_text("The quick brown fox jumps over the lazy dog. " * 100)
    script = ROOT / "examples" / "train_text.py"
    folder = tmp_path / "new" / "model"
    result = run_forked(
        script, text, "--output", folder, "--steps", "150", "--device", device, *SMALL
    )
    assert float(re.search(r"held-out loss: ([\d.]+)", result.stdout)[1]) < 0.2
    assert "150/150" in result.stderr and "brown fox jumps over" in result.stdout

    options = "--prompt", "the lazy dog. The", "--tokens", "12", "--temperature", "0"
    run_example("generate", folder, *options, "--device", device)
    printed = capsys.readouterr().out
    assert re.fullmatch(
        r"the lazy dog. The quick brown\n\ngenerated [\d,]+ tokens a second\n", printed
    )


def test_generating_with_a_tokenizer(tmp_path, capsys):
    import tokenizers
    import transformers

    words = tokenizers.Tokenizer(tokenizers.models.WordLevel({"a": 0, "b": 1, "c": 2}, "a"))
    words.pre_tokenizer = tokenizers.pre_tokenizers.Whitespace()
    transformers.PreTrainedTokenizerFast(tokenizer_object=words).save_pretrained(tmp_path / "words")
    for size in (2, 3):
        tiny_model(vocab_size=size).save_pretrained(tmp_path / str(size))
    options = "--tokenizer", tmp_path / "words", "--prompt", "c b", "--tokens", "30"
    run_example("generate", tmp_path / "3", *options)
    assert re.match(r"c b( [abc]){30}\n", capsys.readouterr().out)
    with pytest.raises(SystemExit, match="has 3 tokens, and the model only 2"):
        run_example("generate", tmp_path / "2", *options)


def test_a_character_is_printed_whole(capsys):
    printer = BytePrinter()
    for byte in "\N{EURO SIGN}".encode() + b"\xe2":
        printer.put(torch.tensor([[byte]]))
    printer.end()
    assert capsys.readouterr().out == "\N{EURO SIGN}\N{REPLACEMENT CHARACTER}\n"


def test_unusable_folders(tmp_path):
    with pytest.raises(SystemExit, match=r"there is no folder .*missing"):
        run_example("generate", tmp_path / "missing")
    (tmp_path / "file").touch()
    with pytest.raises(SystemExit, match=r"cannot save to .*model: Not a directory"):
        run_example("train_text", "--output", tmp_path / "file" / "model")


@pytest.mark.costly(1)
@pytest.mark.parametrize("flags", [[], ["--mamba2"]], ids=["mamba1", "mamba2"])
def test_each_batched_request_gets_its_own_text(device, flags):
    script = ROOT / "examples" / "continuous_batching.py"
    result = run_forked(script, "--device", device, *SMALL, *flags)
    assert result.stdout.count("as alone") == 6, result.stdout + result.stderr


@pytest.mark.costly(1)
@pytest.mark.parametrize("flags", [[], ["--mamba2"], ["--mamba3=siso"], ["--mamba3=mimo"]], ids=str)
def test_first_losses_match_the_reference_backend(device, flags):
    options = train_text.parse_arguments(["--device", device, *SMALL, *flags])
    data, _ = train_text.load_text(None, options.length)

    def losses(backend):
        with ssm_cuda.use_backend(backend):
            steps = train_text.train(train_text.new_model(options), data, options)
            return list(itertools.islice(steps, 50))

    assert losses("native") == pytest.approx(losses("reference"), rel=0.01)


@pytest.mark.parametrize("carry_state", [True, False])
@pytest.mark.parametrize("mamba2", [False, True])
def test_only_the_state_reaches_past_the_convolutions(carry_state, mamba2):
    torch.manual_seed(0)
    model, text = byte_mamba(16, 2, carry_state, mamba2), torch.randint(256, (1, 20))
    changed = torch.cat([255 - text[:, :1], text[:, 1:]], dim=1)
    assert torch.equal(model(text).logits[:, 3:], model(changed).logits[:, 3:]) != carry_state


@pytest.mark.parametrize("carry_state", [True, False])
@pytest.mark.parametrize("variant", ["siso", "mimo"])
def test_mamba3_has_no_context_but_its_state(carry_state, variant):
    """The phases still run on, and change how each token's own term is rounded."""
    torch.manual_seed(0)
    model, text = byte_mamba(16, 2, carry_state, mamba3=variant), torch.randint(256, (1, 20))
    alone = model(text.T).logits.transpose(0, 1)
    assert torch.allclose(model(text).logits, alone, atol=1e-5) != carry_state


@pytest.mark.parametrize("variant", ["siso", "mimo"])
@pytest.mark.costly(1)
def test_mamba3_learns_a_text_and_continues_it(variant, tmp_path, device, capsys):
    text, folder = tmp_path / "text.txt", tmp_path / "model"
    text.write_text("The quick brown fox jumps over the lazy dog. " * 100)
    options = "--output", folder, "--steps", "150", "--sample-bytes", "0", "--device", device
    run_example("train_text", text, "--mamba3", variant, *options, *SMALL)
    assert float(re.search(r"held-out loss: ([\d.]+)", capsys.readouterr().out)[1]) < 0.2
    options = "--prompt", "the lazy dog. The", "--tokens", "12", "--temperature", "0"
    run_example("generate", folder, *options, "--device", device)
    assert capsys.readouterr().out.startswith("the lazy dog. The quick brown\n")


@pytest.mark.parametrize("carry_state", [True, False])
@pytest.mark.parametrize("layer", [{}, {"mamba2": True}, {"mamba3": "mimo"}], ids=str)
def test_prefills_and_steps_in_a_pool_give_the_whole(device, carry_state, layer):
    torch.manual_seed(0)
    model = byte_mamba(16, 2, carry_state, **layer).to(device)
    text, pools = torch.randint(256, (2, 90), device=device), model.allocate_inference_cache(3, 0)
    slots = torch.tensor([2, 0], device=device)
    pieces = [
        step(model, piece, pools, state_indices=slots)
        for piece in text.split([70, 15, 1, 3, 1], dim=1)
    ]
    torch.testing.assert_close(torch.cat(pieces, dim=1), model(text).logits)
    at_once = model.allocate_inference_cache(2, 0)
    step(model, text, at_once)
    for key, pool in pools.items():
        for state, expected in zip(pool, at_once[key], strict=True):
            assert_close_in_float32(state[slots], expected)


@pytest.mark.parametrize("mamba2", [False, True])
def test_rejecting_draft_tokens_restores_both_states(device, mamba2):
    torch.manual_seed(0)
    model = byte_mamba(16, 2, mamba2=mamba2).to(device)
    text, pools = torch.randint(256, (3, 16), device=device), model.allocate_inference_cache(15, 0)
    rows, accepted = torch.arange(3, device=device), torch.tensor([0, 2, 4], device=device)
    step(model, text[:, :10], pools)
    draft = torch.where(
        torch.arange(4, device=device) < accepted[:, None], text[:, 10:14], 255 - text[:, 10:14]
    )
    kept = torch.arange(3, 15, device=device).view(3, 4)
    step(model, draft, pools, dst_indices=kept)

    resumed = torch.cat([rows[:, None], kept], dim=1)[rows, accepted]
    logits = step(model, text[rows, 10 + accepted, None], pools, state_indices=resumed)
    torch.testing.assert_close(logits[:, 0], model(text).logits[rows, 10 + accepted])


def test_unusable_files(tmp_path):
    with pytest.raises(SystemExit, match="cannot read"):
        train_text.load_text(tmp_path / "missing", 8)
    (tmp_path / "short").write_text("abc")
    with pytest.raises(SystemExit, match="has 3 bytes, and --length 8 needs 90"):
        train_text.load_text(tmp_path / "short", 8)


def test_both_layers_fit_the_oscillator(tmp_path, device):
    pytest.importorskip("matplotlib")
    script = ROOT / "examples" / "fit_oscillator.py"
    result = run_forked(script, "--device", device, "--output", tmp_path / "fit.png")
    errors = [float(text) for text in re.findall(r"held-out error ([\d.]+)%", result.stdout)]
    assert len(errors) == 2 and max(errors) < 5, result.stdout + result.stderr
    assert (tmp_path / "fit.png").read_bytes().startswith(b"\x89PNG")


TEXT = "Le c\N{LATIN SMALL LIGATURE OE}ur a ses raisons.\n" * 10


@pytest.mark.parametrize(
    ("written", "given"),
    [("utf-8", "utf-8"), ("utf-8-sig", "utf-8"), ("utf-16", "utf-16"), ("cp1252", "cp1252")],
)
def test_text_is_the_same_in_any_encoding(tmp_path, written, given):
    (tmp_path / "text").write_text(TEXT, written, newline="\r\n")
    assert bytes(torch.cat(train_text.load_text(tmp_path / "text", 8, given))) == TEXT.encode()


@pytest.mark.parametrize("written", ["utf-16", "utf-16-le", "utf-32", "cp1252"])
def test_another_encoding_is_named_as_the_cause(tmp_path, written):
    (tmp_path / "text").write_text(TEXT, written)
    with pytest.raises(SystemExit, match=r"is not utf-8 text .* --encoding utf-16"):
        train_text.load_text(tmp_path / "text", 8)


@pytest.mark.parametrize(
    ("command", "message"),
    [
        ("train_text --device gpu", "no device 'gpu' here, only cpu"),
        ("train_text --device cuda:99", "no device 'cuda:99' here"),
        ("train_text --learning-rate inf", "must be a finite number"),
        (f"train_text --seed {2**64}", "must fit in 64 bits"),
        ("train_text --mamba2 --mamba3 siso", "not allowed with argument --mamba2"),
        ("continuous_batching --device gpu", "no device 'gpu' here"),
        ("continuous_batching --mamba3 siso", "cannot keep the shared prefix"),
        ("fit_oscillator --device gpu", "no device 'gpu' here"),
        ("fit_oscillator --steps 0", "must be at least 1"),
        ("fit_oscillator --output fit.txt", "name ends in one of|needs matplotlib"),
        ("context_parallel --length 0", "must be at least 1"),
        ("context_parallel --device cuda", "needs a GPU for each process"),
    ],
)
def test_bad_options_get_a_message(command, message, monkeypatch, capsys):
    monkeypatch.setenv("LOCAL_WORLD_SIZE", "99")
    with pytest.raises(SystemExit):
        run_example(*command.split())
    assert re.search(message, capsys.readouterr().err)
