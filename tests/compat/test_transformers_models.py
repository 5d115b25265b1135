"""However a patched model is run, each sequence gets the logits of its own plain full pass."""

import pytest
import torch
from support.layers import assert_near
from support.transformers_models import (
    CONFIGS,
    MAMBA1,
    MAMBA2,
    alone,
    build,
    continued,
    generated,
    installed,
    logits_of,
    marks_of,
    mask_of,
    needs_plain_stock,
    positions_under,
    text_of,
    transformers,
)

from ssm_cuda import _testing
from ssm_cuda.compat import patch_transformers

pytestmark = needs_plain_stock
each_family = pytest.mark.parametrize("family", installed(*CONFIGS))
LENGTHS = [5, 1, 2, 9]
WINDOWED = ("lfm3", "glm5_next", "qwen4", "inkling")


@pytest.fixture(autouse=True)
def patch(without_tf32):
    with torch.no_grad(), patch_transformers() as handle:
        yield handle


def assert_each_row_as_if_alone(model, text, mask, logits):
    kept = mask.bool()
    assert_near(
        logits[kept], alone(model, [row[flags] for row, flags in zip(text, kept, strict=True)])
    )


@each_family
def test_the_full_pass_is_the_stock_model_s(family, device, patch):
    model, text = build(family, device), text_of(2, 17, device)
    ours = logits_of(model, text)
    patch.undo()
    assert_near(ours, logits_of(model, text))


@pytest.mark.costly(6)
@each_family
def test_continued_in_pieces(family, device):
    model, text = build(family, device), text_of(2, 17, device)
    full = logits_of(model, text, use_cache=False)
    assert_near(continued(model, text, [1, 2, 1, 9, 1, 3]), full)


@pytest.mark.costly(6)
@each_family
def test_padded(family, device):
    model, text = build(family, device), text_of(3, 12, device)
    mask = mask_of("111111111111", "000001111111", "111111110000", device=device)
    logits = logits_of(model, text, attention_mask=mask, use_cache=False)
    assert_each_row_as_if_alone(model, text, mask, logits)


@pytest.mark.costly(6)
@each_family
def test_padded_on_the_left_and_continued_in_pieces(family, device):
    model, text = build(family, device), text_of(2, 12, device)
    mask = mask_of("111111111111", "000001111111", device=device)
    assert_each_row_as_if_alone(model, text, mask, continued(model, text, [2, 1, 4, 1, 4], mask))


@pytest.mark.costly(6)
@each_family
def test_padded_between_the_turns_of_a_dialogue(family, device):
    model, text = build(family, device), text_of(2, 14, device)
    mask = mask_of("11111001110111", "01100111111111", device=device)
    keywords = {"attention_mask": mask, "position_ids": positions_under(mask), "use_cache": False}
    if family.startswith(WINDOWED):
        with pytest.raises(ValueError, match="padding between the tokens"):
            model(text, **keywords)
        return
    assert_each_row_as_if_alone(model, text, mask, logits_of(model, text, **keywords))
    assert_each_row_as_if_alone(model, text, mask, continued(model, text, [5, 4, 1, 1, 1, 2], mask))
    without_positions = logits_of(model, text, attention_mask=mask, use_cache=False)
    assert_each_row_as_if_alone(model, text, mask, without_positions)


@pytest.mark.costly(6)
@each_family
def test_packed(family, device):
    model, text = build(family, device), text_of(1, sum(LENGTHS), device)
    expected, marks = alone(model, text[0].split(LENGTHS)), marks_of(LENGTHS, device)
    marks["all"] = {name: value for each in marks.values() for name, value in each.items()}
    assert _testing.relative_error(logits_of(model, text)[0], expected) > 0.01
    results = {name: logits_of(model, text, **each)[0] for name, each in marks.items()}
    assert_near(dict(enumerate(results.values())), dict.fromkeys(range(len(marks)), expected))


@pytest.mark.costly(6)
@each_family
def test_packed_in_padded_rows(family, device):
    model, text = build(family, device), text_of(2, 8, device)
    mask = mask_of("11111100", "01111111", device=device)
    positions = mask_of("01201200", "00101234", device=device)
    logits = logits_of(model, text, attention_mask=mask, position_ids=positions)
    assert_near(logits[mask.bool()], alone(model, text[mask.bool()].split([3, 3, 2, 5])))


@pytest.mark.costly(6)
@pytest.mark.parametrize("family", installed(*MAMBA1, *MAMBA2, "lfm2", "qwen3_next", "inkling"))
@pytest.mark.parametrize(
    "way",
    [{}, {"prefill_chunk_size": 4}, {"cache_implementation": "static", "disable_compile": True}],
    ids=["plain", "chunked", "static"],
)
def test_generate(family, way, device):
    model, text = build(family, device), text_of(2, 11, device)
    counts_tokens = hasattr(transformers.cache_utils.LinearAttentionLayer, "get_seq_length")
    if "prefill_chunk_size" in way and "mamba" in family and not counts_tokens:
        pytest.skip("this version of transformers has no chunks for models without attention")
    if family == "inkling" and "cache_implementation" in way and not counts_tokens:
        pytest.skip("this version of transformers has no static cache for it")
    mask = mask_of("11111111111", "00000011111", device=device)
    text, logits = generated(model, text * mask, attention_mask=mask, **way)
    for row, first in enumerate([0, 6]):
        assert_near(logits[row], alone(model, [text[row, first:-1]])[-5:])


@pytest.mark.parametrize("family", ["mamba", "jamba", "zamba", "mamba2", "bamba", "qwen3_next"])
def test_rolled_back(family, device):
    """As in assisted decoding, where the last tokens of a piece are scanned one at a time."""
    model, text = build(family, device), text_of(2, 14, device)
    cache = transformers.DynamicCache(config=model.config)
    if not hasattr(cache, "get_recurrent_states_to_keep"):
        pytest.skip("this version of transformers cannot roll a state back")
    cache.activate_past_recording(recurrent_states_to_keep=3)
    if family == "zamba":
        with pytest.raises(ValueError, match="cannot roll its cache back"):
            continued(model, text, [14], cache=cache)
        return
    logits = continued(model, text[:, :11], [4, 7], cache=cache)[:, :9]
    cache.crop(-2)
    logits = torch.cat([logits, continued(model, text[:, 9:], [2, 3], cache=cache)], 1)
    assert_near(logits, logits_of(model, text))


@pytest.mark.parametrize("family", ["lfm2", "inkling"])
def test_assisted_decoding(family, device):
    model, prompt = build(family, device), torch.arange(3, 50, device=device)[None]
    text, logits = generated(model, prompt, prompt_lookup_num_tokens=3)
    assert_near(logits[0], alone(model, [text[0, :-1]])[-5:])


@pytest.mark.parametrize(
    "family, row, chunk, message",
    [
        ("bamba", "0011", 1, "must be at least 2"),
        ("falcon_h1", "0011", 1, "must be at least 2"),
        ("inkling", "1011", None, "between the tokens"),
    ],
)
def test_padding_that_a_static_cache_would_hide_is_refused(family, row, chunk, message):
    with pytest.raises(ValueError, match=message):
        generated(
            build(family), text_of(1, 4), attention_mask=mask_of(row), prefill_chunk_size=chunk,
            cache_implementation="static",
        )  # fmt: skip


def test_left_padding_that_would_scale_attention_is_refused():
    with pytest.raises(ValueError, match="left padding beyond 20 tokens"):
        build("inkling")(text_of(1, 21), attention_mask=mask_of("0" + "1" * 20))
