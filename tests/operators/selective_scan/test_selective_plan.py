"""The CUDA plan is a pure function, so these need no GPU."""

import pytest
from hypothesis import given
from hypothesis import strategies as st
from support.selective_scan import TILE

from ssm_cuda import _testing

both_passes = pytest.mark.parametrize("backward", [False, True])


def plan(batch, dim, length, states=16, **options):
    sizes = {"batch": batch, "dim": dim, "length": length, "states": states}
    return _testing.cuda_plan("selective_scan", **sizes, **options)


@both_passes
@given(
    batch=st.integers(0, 600),
    dim=st.integers(0, 10_000),
    length=st.integers(0, 2**22),
    states=st.integers(0, 300),
    gpu=st.sampled_from(list(_testing.GPUS)),
)
def test_covers_every_step_and_state(backward, batch, dim, length, states, gpu):
    p = plan(batch, dim, length, states, gpu=gpu, backward=backward)
    steps = p.split_tiles * TILE
    assert (p.splits - 1) * steps < max(length, 1) <= p.splits * steps
    tile_states = 4 * p.lane_states
    assert (p.state_tiles - 1) * tile_states < max(states, 1) <= p.state_tiles * tile_states


@both_passes
@pytest.mark.parametrize("gpu", list(_testing.GPUS))
def test_few_channels_split_time(backward, gpu):
    assert (
        plan(1, 64, 65_536, gpu=gpu, backward=backward).splits * 2
        >= _testing.GPUS[gpu]["multiprocessors"]
    )


@both_passes
@pytest.mark.parametrize("shape", [(128, 384, 197), (64, 5120, 4096)])
def test_many_channels_need_no_summaries(backward, shape):
    p = plan(*shape, backward=backward)
    assert p.splits == 1


def test_backward_stream_k_gives_each_multiprocessor_one_block():
    """192 blocks would leave 60 multiprocessors with twice the work of the others."""
    p = plan(8, 1536, 2048, backward=True)
    assert (p.splits, p.stream_k_blocks) == (1, 132)


def test_a_short_last_split_takes_the_places_that_are_left():
    """96 long blocks leave 36 of 132 places, in which the 96 short ones take three turns."""
    p = plan(4, 1536, 2048, backward=True)
    assert (p.splits, p.split_tiles, p.stream_k_blocks) == (2, 49, 0)


def test_the_backward_scan_has_a_second_stage_only_where_it_fits():
    for gpu, device in _testing.GPUS.items():
        stages = plan(8, 1536, 2048, gpu=gpu, backward=True).backward_stages
        assert stages == (2 if device["shared_bytes"] > 200 * 1024 else 1)


def test_forward_stream_k_evens_out_the_multiprocessors():
    """160 blocks would leave 28 multiprocessors with twice the work of the others."""
    p = plan(1, 5120, 2048)
    assert (p.splits, p.stream_k_blocks) == (1, 132)
    assert plan(1, 132 * 32, 2048).stream_k_blocks == 0


@both_passes
@pytest.mark.parametrize(("dim", "length"), [(384, 3136), (768, 784), (1536, 196), (3072, 49)])
def test_few_states_have_blocks_that_divide_a_group_evenly(backward, dim, length):
    p = plan(128, dim, length, 1, groups=4, backward=backward)
    assert p.splits == 1 and p.few_states_channels >= (32 if backward else 16)
    assert dim // 4 % p.few_states_channels == 0


@pytest.mark.parametrize(
    "change",
    [
        {"states": 4},
        {"states": 5, "backward": True},
        {"states": 3, "backward": True, "packed_io": True},
        {"plain_rows": False},
        {"batch_invariant": True},
        {"states": 2, "packed_io": True},
        {"batch": 1},
        {"length": 10**6},
    ],
    ids=str,
)
def test_calls_that_keep_lanes_over_states(change):
    problem = {"batch": 128, "dim": 384, "length": 3136, "states": 1}
    assert plan(**problem).few_states_channels > 0
    assert plan(**problem | change).few_states_channels == 0


@pytest.mark.parametrize(
    ("forced", "channels"),
    [({"few_states_channels": 8}, 8), ({"few_states_channels": -1}, 0), ({"splits": 1}, 0)],
    ids=str,
)
def test_the_kernels_for_few_states_can_be_forced_or_ruled_out(forced, channels):
    with _testing.force_plans(selective_scan=forced):
        assert plan(128, 384, 3136, 1).few_states_channels == channels


def test_forced_fields_replace_the_plans_own_until_their_block_ends():
    chosen = plan(4, 5120, 4096, backward=True)
    with _testing.force_plans(selective_scan={"splits": 4}):
        with _testing.force_plans(selective_scan={"stream_k_blocks": 7}):
            forward, backward = (plan(4, 5120, 4096, backward=b) for b in (False, True))
        outer = plan(4, 5120, 4096, backward=True)
    assert [(p.splits, p.stream_k_blocks) for p in (forward, backward)] == [(1, 7), (1, 7)]
    assert (outer.splits, outer.stream_k_blocks) == (4, 0)
    assert plan(4, 5120, 4096, backward=True) == chosen


def test_an_unknown_field_is_refused_with_the_known_ones():
    with (
        pytest.raises(RuntimeError, match=r"selective_scan\.parts\. .* selective_scan\.splits"),
        _testing.force_plans(selective_scan={"parts": 2}),
    ):
        plan(1, 64, 64)
    with pytest.raises(RuntimeError, match="no field is named heads"):
        plan(1, 64, 64, heads=2)
