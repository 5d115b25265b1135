"""The CUDA plan is a pure function, so these need no GPU."""

import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st

from ssm_cuda import _testing

SIZES = "batch", "length", "heads", "head_dim", "states", "groups"
KERNELS = "forward", "summary", "state_passing", "backward"


def plan(*shape, **options):
    return _testing.cuda_plan("chunk_scan", **dict(zip(SIZES, shape, strict=True)), **options)


@given(
    sizes=st.tuples(*(st.integers(0, most) for most in (600, 2**22, 200, 300, 600))),
    groups=st.integers(1, 9),
    dtype=st.sampled_from(list(_testing.BOUNDS)),
    gated=st.booleans(),
    gpu=st.sampled_from(list(_testing.GPUS)),
)
def test_fits_the_gpu_and_covers_every_state(sizes, groups, dtype, gated, gpu):
    batch, length, group_heads, head_dim, states = sizes
    shape = batch, length, groups * group_heads, head_dim, states, groups
    p = plan(*shape, dtype=dtype, gated=gated, gpu=gpu)
    for kernel in KERNELS:
        assert getattr(p, f"{kernel}_stages") >= 1
        assert getattr(p, f"{kernel}_shared_bytes") <= _testing.GPUS[gpu]["shared_bytes"] - 1024
    assert (
        (p.state_tiles - 1) * p.state_tile_size
        < max(states, 1)
        <= p.state_tiles * p.state_tile_size
    )
    assert p.splits >= 1 and 1 <= p.round_groups <= groups
    assert 1 <= p.backward_head_tiles <= p.round_head_tiles


@pytest.mark.parametrize(
    ("dtype", "gpu", "wgmma"),
    [
        (torch.bfloat16, "H100", 1),
        (torch.float16, "H100", 1),
        (torch.float32, "H100", 1),
        (torch.float32, "A100", 0),
        (torch.float16, "A100", 0),
    ],
)
def test_wgmma_is_for_hopper(dtype, gpu, wgmma):
    assert plan(1, 512, 8, 64, 128, 1, dtype=dtype, gpu=gpu).wgmma == wgmma


def test_heads_share_a_block_as_far_as_they_fill_the_gpu():
    shapes = [(1, 8192, 128, 64, 128, 8), (8, 2048, 24, 64, 128, 1), (4, 4096, 80, 64, 128, 1)]
    plans = [plan(*shape) for shape in shapes]
    assert [(p.head_tiles_per_block, p.splits) for p in plans] == [(1, 1), (2, 1), (3, 1)]


def test_time_is_split_for_few_heads():
    p = plan(1, 65536, 4, 64, 128, 1)
    assert 100 <= p.splits * -(-4 // p.head_tiles_per_block) <= 132
    assert not p.recomputes_prefix
    assert plan(1, 64, 4, 64, 128, 1).splits == 1


def test_short_splits_recompute_their_prefix_on_spare_multiprocessors():
    p = plan(1, 512, 16, 64, 128, 1)
    assert (p.head_tiles_per_block, p.splits, p.recomputes_prefix) == (1, 8, True)
    assert plan(8, 512, 16, 64, 128, 1).splits == 1


@pytest.mark.parametrize(("batch", "length"), [(256, 64), (83, 197), (600, 1)])
def test_many_short_rows_are_joined_and_split_between_sequences(batch, length):
    p = plan(batch, length, 80, 64, 128, 1, may_join_rows=True)
    chunks = -(-length // 64)
    assert p.joins_rows and p.splits < batch / 2
    assert -(-batch * chunks // p.splits) % chunks == 0


@pytest.mark.parametrize("shape", [(4, 4096, 80), (8, 2048, 24), (2, 64, 80)])
def test_rows_that_are_long_or_few_are_not_joined(shape):
    assert not plan(*shape, 64, 128, 1, may_join_rows=True).joins_rows


@pytest.mark.parametrize("dtype", list(_testing.BOUNDS))
@pytest.mark.parametrize("groups", [1, 8])
@pytest.mark.parametrize("states", [16, 64, 256])
def test_checkpoints_take_little_more_than_x_unless_they_save_the_terms(dtype, groups, states):
    heads, length = 128, 8192
    p = plan(2, length, heads, 64, states, groups, dtype=dtype)
    checkpoints = 2 * length // (64 * p.checkpoint_chunks) * p.round_groups * p.round_head_tiles
    undivided = groups == 1 and states > 64 and p.backward_head_tiles == heads
    assert checkpoints * p.checkpoint_states <= (2 if undivided else 1.25) * length * heads


def test_one_block_has_all_the_heads_of_a_large_call():
    assert plan(4, 4096, 80, 64, 128, 1).backward_head_tiles == 80
    assert plan(1, 512, 80, 64, 128, 1).backward_head_tiles < 80


@pytest.mark.parametrize("edge_rows", [0, 1, 2])
def test_states_at_the_edges_cost_no_further_round(edge_rows):
    p = plan(8, 2048, 24, 64, 128, 1, edge_rows=edge_rows)
    assert p.round_head_tiles == p.backward_head_tiles == 24


def test_checkpoints_of_16_bits_shrink_with_the_state():
    kept = [plan(4, 2048, 48, 64, states, 1).checkpoint_states for states in (3, 16, 84, 256)]
    assert kept == [8, 16, 88, 128]


def test_too_little_shared_memory():
    with pytest.raises(RuntimeError, match="too little shared memory"):
        plan(
            1,
            512,
            8,
            64,
            128,
            1,
            dtype=torch.float32,
            gpu="A100",
            multiprocessors=40,
            shared_bytes=64 * 1024,
        )


def test_prefill_of_many_requests_splits_time_because_its_summaries_are_short():
    shape = 1, 8192, 128, 64, 128, 8
    assert plan(*shape).splits == 1
    many = plan(*shape, sequences=64)
    assert (many.splits, many.head_tiles_per_block, many.recomputes_prefix) == (2, 2, False)
