import copy
from types import SimpleNamespace

import pytest
import torch
from support.language_models import assert_close, each_kind, tiny_model, tokens
from support.layers import operators_run

from ssm_cuda.nn import Mamba2, MambaLMHeadModel, _decoder, _rings
from ssm_cuda.nn._generation import GenerationMixin
from ssm_cuda.nn._sampling import sample

WITH_SCORES = {"return_dict_in_generate": True, "output_scores": True}


def scores_of(model, prompt, max_length, **options):
    return torch.stack(model.generate(prompt, max_length, **WITH_SCORES, **options).scores, 1)


@each_kind
@pytest.mark.parametrize("cg", [None, False, True])
def test_scores_are_the_logits_of_a_full_pass(device, kind, cg):
    model, x = tiny_model(kind, device), tokens(3, 12, device)
    output = model.generate(x[:, :5], 12, teacher_outputs=x[:, :9], cg=cg, **WITH_SCORES)
    logits = model(output.sequences).logits
    assert torch.equal(output["sequences"][:, :9], x[:, :9])
    assert torch.equal(output.sequences[:, 9:], logits[:, 8:-1].argmax(-1))
    assert_close(torch.stack(output.scores, 1), logits[:, 4:-1])


@each_kind
def test_a_step_needs_no_python_value_that_changes(kind, monkeypatch):
    """A replay sees the offset of its capture, and tensors at the addresses that they had."""

    def run_and_freeze(step, device):
        first, frozen = step(), copy.copy(step.__self__)
        frozen._params = copy.copy(frozen._params)
        return first, frozen._step

    monkeypatch.setattr(_decoder, "run_and_capture", run_and_freeze)
    model, x = tiny_model(kind), tokens(2, 9)
    given = iter([*x[:, 4:].split(1, 1), x[:, :1]])
    decoder = _decoder.Decoder(model, 9, True, lambda logits, tokens: tokens.copy_(next(given)))
    logits = [decoder.prefill(x[:, :4], None), *(decoder.step() for _ in range(5))]
    assert_close(torch.stack(logits, 1), model(x).logits[:, 3:])


@pytest.fixture
def as_graphs(device, monkeypatch):
    """On the CPU, `generate` takes its way for graphs, and a replay is another call."""
    if device == "cpu":
        for module in ("_decoder", "_generation"):
            monkeypatch.setattr(f"ssm_cuda.nn.{module}.may_capture", lambda *_: True)
        monkeypatch.setattr(_decoder, "run_and_capture", lambda step, device: (step(), step))
        monkeypatch.setattr(_decoder.Decoder, "close", lambda decoder: None)


@each_kind
@pytest.mark.usefixtures("as_graphs")
def test_large_states_defer_their_writes(device, kind, monkeypatch):
    monkeypatch.setattr(_rings, "MIN_STATE_BYTES", 0)
    model, x, scores = tiny_model(kind, device), tokens(3, 45, device), []
    ran = operators_run(lambda: scores.append(scores_of(model, x[:, :4], 45, teacher_outputs=x)))
    has_mamba2 = any(isinstance(module, Mamba2) for module in model.modules())
    assert ("_mamba2_mixer_deferred_step" in ran) == has_mamba2
    assert_close(scores[0], model(x).logits[:, 3:-1])


@pytest.mark.usefixtures("as_graphs")
def test_a_graph_samples_and_ends_as_a_loop_does(device):
    model, prompt = tiny_model(device=device), tokens(1, 3, device)
    options = {"top_k": 20, "top_p": 0.9, "min_p": 0.01, "repetition_penalty": 50.0} | WITH_SCORES

    def generate(**others):
        torch.manual_seed(0)
        return model.generate(prompt, 14, **options, **others)

    whole = generate(cg=False).sequences[0].tolist()
    assert generate().sequences[0].tolist() == whole
    for end in whole[3:]:
        output = generate(eos_token_id=end)
        assert output.sequences[0].tolist() == whole[: whole.index(end, 3) + 1]
        assert len(output.scores) == output.sequences.shape[1] - 3


@pytest.mark.usefixtures("as_graphs")
def test_nothing_is_read_after_the_end_token_of_a_teacher(device):
    teacher = torch.tensor([[1, 2, 3, 4, 9, -100, -100, -100]], device=device)
    model = tiny_model(device=device)
    found = model.generate(teacher[:, :2], 8, eos_token_id=9, teacher_outputs=teacher)
    assert torch.equal(found, teacher[:, :5])


@pytest.mark.parametrize("dtype", [torch.float16, torch.bfloat16])
def test_graphs_are_the_default_and_never_go_stale(cuda, dtype, monkeypatch):
    replays, replay = [], torch.cuda.CUDAGraph.replay
    monkeypatch.setattr(torch.cuda.CUDAGraph, "replay", lambda g: replays.append(replay(g)))
    model, x = tiny_model("hybrid", cuda, dtype), tokens(2, 10, cuda)
    for seed in (1, 2):
        model.load_state_dict(tiny_model("hybrid", cuda, dtype, seed).state_dict(), assign=True)
        eager = scores_of(model, x[:, :4], 10, teacher_outputs=x, cg=False)
        graphed = scores_of(model, x[:, :4], 10, teacher_outputs=x)
        assert (graphed - eager).norm() <= 4 * torch.finfo(dtype).eps * eager.norm()
        assert len(replays) == 4 * seed


def test_a_hook_runs_at_every_step(device):
    model, calls = tiny_model(device=device), []
    model.backbone.layers[1].register_forward_hook(lambda *_: calls.append(1))
    model.generate(tokens(1, 2, device), 8)
    assert len(calls) == 6


def test_only_known_modules_are_captured_by_default(monkeypatch):
    class Renamed(MambaLMHeadModel):
        pass

    class Overridden(MambaLMHeadModel):
        def forward(self, *args, **keywords):
            return super().forward(*args, **keywords)

    monkeypatch.setattr(_decoder, "has_kernels", lambda device: True)
    model, gpu = tiny_model("hybrid"), torch.device("cuda")
    assert _decoder.may_capture(model, gpu) and _decoder.may_capture(Renamed(model.config), gpu)
    assert not _decoder.may_capture(Overridden(model.config), gpu)
    assert not _decoder.may_capture(model, torch.device("cpu"))
    model.lm_head.register_forward_pre_hook(print)
    assert not _decoder.may_capture(model, gpu)


class Counter(GenerationMixin):
    """It likes the token after the last one best, and the one after that second best."""

    def __call__(self, input_ids, **unused):
        return SimpleNamespace(logits=8.0 - (torch.arange(8) - input_ids[..., None] - 1) % 8)


def test_rows_end_one_by_one_and_are_streamed():
    events = []
    streamer = SimpleNamespace(
        put=lambda x: events.append(x.tolist()), end=lambda: events.append(0)
    )
    prompt = torch.tensor([[3], [1]])
    sequences = Counter().generate(prompt, 20, eos_token_id=4, streamer=streamer)
    assert sequences.tolist() == [[3, 4, 4, 4], [1, 2, 3, 4]]
    assert events == [[[3], [1]], [[4], [2]], [[4], [3]], [[4], [4]], 0]
    assert Counter().generate(prompt, 20, eos_token_id=[2, 5]).tolist() == [[3, 4, 5], [1, 2, 2]]
    assert torch.equal(Counter().generate(prompt, 1), prompt)
    with pytest.raises(ValueError):
        Counter().generate(prompt, 0, streamer=streamer)
    assert events[5:] == [0]


def test_the_penalty_counts_the_prompt_and_new_tokens_but_not_padding():
    generate = Counter().generate
    assert generate(torch.tensor([[2, 0]]), 5, repetition_penalty=9).tolist() == [[2, 0, 1, 3, 4]]
    limited = generate(torch.tensor([[7]]), 5, repetition_penalty=9, vocab_size=3, **WITH_SCORES)
    assert limited.sequences.tolist() == [[7, 0, 1, 2, 0]]
    assert limited.scores[-1].tolist() == [[3, 2, 1]]
    mask = torch.tensor([[0, 1]])
    padded = generate(torch.tensor([[2, 0]]), 4, repetition_penalty=9, attention_mask=mask)
    assert padded.tolist() == [[2, 0, 1, 2]]


@pytest.mark.every_case
@pytest.mark.parametrize(
    ("options", "weights"),
    [
        ({"top_k": 1}, [0, 1, 0, 0]),
        ({"top_k": 0}, [1, 4, 2, 3]),
        ({"top_k": 99, "top_p": 1.0}, [1, 4, 2, 3]),
        ({"top_k": 2}, [0, 4, 0, 3]),
        ({"top_k": 0, "top_p": 0.75}, [0, 4, 2, 3]),
        ({"top_k": 3, "top_p": 0.75}, [0, 4, 0, 3]),
        ({"top_k": 0, "top_p": 1e-9}, [0, 1, 0, 0]),
        ({"top_k": 0, "min_p": 0.4}, [0, 4, 2, 3]),
        ({"top_k": 3, "min_p": 0.4, "temperature": 0.5}, [0, 16, 0, 9]),
        ({"top_k": 0, "temperature": 0.5}, [1, 16, 4, 9]),
        ({"top_k": 0, "temperature": 0}, [0, 1, 0, 0]),
        ({"top_k": 0, "temperature": 1e-38}, [0, 1, 0, 0]),
    ],
)
def test_tokens_are_drawn_with_these_weights(device, options, weights):
    torch.manual_seed(0)
    logits = (torch.tensor([1.0, 4, 2, 3], device=device).log() + 7).expand(8000, 4)
    shares = sample(logits, **options).bincount(minlength=4).cpu() / 8000
    expected = torch.tensor(weights) / sum(weights)
    assert torch.equal(shares == 0, expected == 0)
    torch.testing.assert_close(shares, expected, atol=0.025, rtol=0)


def test_generation_under_autocast_keeps_its_cache_in_step(device):
    model, x = tiny_model("hybrid", device), tokens(2, 8, device)
    with torch.autocast(device, torch.bfloat16):
        scores = scores_of(model, x[:, :3], 8, teacher_outputs=x)
    expected = model(x).logits[:, 2:-1]
    assert (scores - expected).norm() <= 4 * torch.finfo(torch.bfloat16).eps * expected.norm()


def test_timing_is_printed(capsys):
    Counter().generate(torch.tensor([[0]]), 4, enable_timing=True)
    assert capsys.readouterr().out.startswith("generated 3 tokens a row in ")


@pytest.mark.every_case
@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"input_ids": [[1]]}, "input_ids must be a tensor, got list"),
        ({"input_ids": torch.ones(2, 3)}, "input_ids must be int32 or int64"),
        ({"input_ids": torch.ones(3).long()}, r"input_ids must have shape \(batch, length\)"),
        ({"input_ids": torch.ones(1, 0).long()}, "at least one token"),
        ({"max_length": 2}, "max_length includes the prompt's 3 tokens, got 2"),
        ({"top_p": 1.5}, "top_p must be from 0 to 1"),
        ({"temperature": -1}, "temperature must be from 0"),
        ({"top_k": 0.9}, "top_k must be an int"),
        ({"repetition_penalty": 0}, "repetition_penalty must be positive"),
        ({"vocab_size": 0}, "vocab_size must be positive"),
        ({"teacher_outputs": torch.ones(1, 5).long()}, "teacher_outputs must have shape"),
        ({"attention_mask": torch.ones(2, 4)}, "attention_mask must have shape"),
        ({"attention_mask": torch.zeros(2, 3)}, "attention_mask must leave at least one token"),
    ],
)
def test_bad_arguments_are_named(options, message):
    with pytest.raises((TypeError, ValueError), match=f"generate: .*{message}"):
        Counter().generate(**{"input_ids": torch.ones(2, 3).long(), "max_length": 5} | options)
