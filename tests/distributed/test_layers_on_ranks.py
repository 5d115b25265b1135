"""The Mamba layers with a context_group, and inside torch's data-parallel wrappers."""

import copy

import pytest
import torch
import torch.distributed as dist
from support import ROOT, run_python, sampling, seq_idx_of
from support.children import CHILDREN, changed, pre_hook, wrapper
from support.language_models import tiny_config, tiny_model
from support.layers import MAMBAS, WIDTH, assert_near, make, tokens
from support.ranks import joined, own_piece, summed
from torch.distributed.device_mesh import DeviceMesh
from torch.distributed.fsdp import MixedPrecisionPolicy, fully_shard
from torch.nn.parallel import DistributedDataParallel
from torch.utils.checkpoint import checkpoint

from ssm_cuda import nn

both_mambas = pytest.mark.parametrize("name", ["mamba", "mamba2"])


def _context(group, name, form, device, change=None, child=""):
    lengths, layer = [21, 2, 0, 17], changed(name, change, child, device, context_group=group)
    alone = copy.deepcopy(layer)
    assert alone.context_group is group
    assert alone.state_dict().keys() == changed(name, change, child).state_dict().keys()
    alone.context_group = None
    x, incoming = tokens(1, 40, device).requires_grad_(), tokens(1, 40, device, seed=2)
    packing = own_packing = {}
    if form == "seq_idx":
        packing = {form: seq_idx_of(40, [5, 22], device)[None]}
        own_packing = {form: own_piece(packing[form], 1, lengths, group)}
    elif form == "cu_seqlens":
        packing = own_packing = {form: torch.tensor([0, 5, 22, 40], device=device)}
    whole = alone(x, **packing)
    whole.backward(incoming)

    piece = own_piece(x.detach(), 1, lengths, group).requires_grad_()
    y = checkpoint(layer, piece, use_reentrant=False, **own_packing) if form else layer(piece)
    y.backward(own_piece(incoming, 1, lengths, group))
    assert_near(
        {0: joined(y, 1, lengths, group), "x": joined(piece.grad, 1, lengths, group)}
        | {k: summed(p.grad, group) for k, p in layer.named_parameters()},
        {0: whole, "x": x.grad} | {k: p.grad for k, p in alone.named_parameters()},
    )
    with pytest.raises(ValueError, match="set context_group to None"):
        layer(piece, inference_params=nn.InferenceParams(40, 1))
    with pytest.raises(ValueError, match="set context_group to None"):
        layer.step(piece, *layer.allocate_inference_cache(1, 40))


@pytest.mark.parametrize("name", MAMBAS)
@pytest.mark.parametrize("form", [None, "seq_idx", "cu_seqlens"])
def test_context_group(name, form, device, on_ranks):
    on_ranks(4, _context, name, form, device)


def _each_child(group, name, form, device):
    with torch.backends.cudnn.flags(enabled=False):  # It would round float32 inputs.
        for child in CHILDREN[name]:
            for change in (pre_hook, wrapper):
                _context(group, name, form, device, change, child)


@both_mambas
@pytest.mark.parametrize("form", [None, "seq_idx", "cu_seqlens"])
def test_changed_children(name, form, device, on_ranks):
    on_ranks(4, _each_child, name, form, device)


def _states_and_directions(group, name):
    torch.manual_seed(0)
    alone = nn.BiMamba(WIDTH, dt_min=0.05, dt_max=0.8) if name == "bimamba" else make(name)
    layer, x, lengths = copy.deepcopy(alone), tokens(2, 20), [11, 2, 7]
    layer.context_group = group
    given = [state.normal_() for state in alone.allocate_inference_cache(2, 0)]
    piece = own_piece(x, 1, lengths, group)
    assert_near(joined(layer(piece), 1, lengths, group), alone(x))
    y, states = layer(piece, initial_state=given, return_final_state=True)
    whole, expected = alone(x, initial_state=given, return_final_state=True)
    found = joined(y, 1, lengths, group), *states
    assert_near(dict(enumerate(found)), dict(enumerate((whole, *expected))))


@pytest.mark.parametrize("name", ["mamba", "mamba2", "bimamba"])
def test_states_surround_the_whole_sequence(name, on_ranks):
    on_ranks(3, _states_and_directions, name)


def _built_too_early(group, layer, without_argument):
    x = tokens(1, 4)
    with pytest.raises(ValueError, match="given as None before init_process_group"):
        layer(x)
    layer.context_group = None
    assert torch.equal(layer(x), without_argument(x))


@both_mambas
def test_the_world_before_it_exists(name, on_ranks):
    layer = make(name, context_group=dist.group.WORLD)
    assert torch.equal(layer(tokens(1, 4)), make(name)(tokens(1, 4)))  # One process is the world.
    on_ranks(2, _built_too_early, layer, make(name))


@pytest.mark.parametrize("name", ["s5", "gamma"])
def test_the_other_layers_refuse_a_group(name):
    layer = make(name)
    layer.context_group = object()
    with pytest.raises(ValueError, match="only the Mamba layers"):
        layer(tokens(1, 4))


def _sharded(model, group, device, **options):
    mesh = DeviceMesh.from_group(group, device)
    for module in (*model, model):
        fully_shard(module, mesh=mesh, **options)
    return model


def _whole(parameter, group):
    """Of a parameter that may be sharded."""
    if not hasattr(parameter, "to_local"):
        return parameter
    return joined(parameter.to_local(), 0, range(dist.get_world_size(group)), group)


def _train(group, name, wrapper, split, device):
    """Three steps, where the ranks divide either the batch or the sequence."""
    alone = torch.nn.Sequential(make(name, device), make(name, device))
    model = copy.deepcopy(alone)
    for layer in model:
        layer.context_group = group if split == "time" else None
    if wrapper == "ddp":
        model = DistributedDataParallel(model, process_group=group)
    else:
        model = _sharded(model, group, device)
    before = [p.detach().clone() for p in alone.parameters()]
    optimizers = [torch.optim.SGD(each.parameters(), 0.02) for each in (alone, model)]
    axis, lengths = (1, [13, 7]) if split == "time" else (0, [1, 2])
    for step in range(3):
        x = tokens(3, 20, device, seed=step)
        alone(x).square().sum().div(60).backward()
        # Both wrappers average over the ranks, where shares must add up.
        model(own_piece(x, axis, lengths, group)).square().sum().div(60 / 2).backward()
        for optimizer in optimizers:
            optimizer.step()
            optimizer.zero_grad()
    for start, own, other in zip(before, model.parameters(), alone.parameters(), strict=True):
        assert not torch.equal(other, start)
        torch.testing.assert_close(_whole(own, group), other, rtol=1e-5, atol=1e-6)


@both_mambas
@pytest.mark.parametrize("wrapper", ["ddp", "fsdp"])
@pytest.mark.parametrize("split", ["batch", "time"])
def test_training(name, wrapper, split, device, on_ranks):
    on_ranks(2, _train, name, wrapper, split, device)


def _sharded_step(group, name):
    layer, x = make(name), tokens(2, 3)
    expected, states = layer(x), layer.allocate_inference_cache(2, 0)
    fully_shard(layer, mesh=DeviceMesh.from_group(group, "cpu"))
    with torch.no_grad():
        assert_near(layer.step(x, *states)[0], expected)


@pytest.mark.parametrize("name", ["mamba", "mamba2", "mamba3"])
def test_step_of_a_sharded_layer(name, on_ranks):
    on_ranks(2, _sharded_step, name)


def _sharded_from_meta(group, kind, folder):
    with torch.device("meta"):
        model = nn.MambaLMHeadModel(tiny_config(kind))
    mesh = DeviceMesh.from_group(group, "cpu")
    for module in (*model.backbone.layers, model):
        fully_shard(module, mesh=mesh)
    model.to_empty(device="cpu")
    for parameter in model.parameters():
        parameter.detach().to_local().fill_(torch.nan)
    model.reset_parameters()
    for (name, own), new in zip(
        model.named_parameters(), tiny_model(kind).parameters(), strict=True
    ):
        assert _whole(own, group).norm().item() == pytest.approx(new.norm().item(), rel=0.5), name
    assert model.lm_head.weight is model.backbone.embedding.weight
    with pytest.raises(ValueError, match="is one rank's shard"):
        model.save_pretrained(folder)
    model(torch.randint(30, (2, 5))).logits.sum().backward()
    assert all(parameter.grad.to_local().isfinite().all() for parameter in model.parameters())


@pytest.mark.parametrize("kind", ["mamba1", "hybrid", "mimo"])
def test_a_model_is_sharded_on_the_meta_device(kind, on_ranks, tmp_path):
    on_ranks(2, _sharded_from_meta, kind, tmp_path)


def _mixed_precision(group, name):
    layer, x = make(name), tokens(2, 20)
    rounded = copy.deepcopy(layer).bfloat16()
    policy = MixedPrecisionPolicy(torch.bfloat16, torch.float32)
    model = _sharded(torch.nn.Sequential(layer), group, "cpu", mp_policy=policy)
    for each in (model, rounded):
        each(x.bfloat16()).float().square().sum().backward()
    for own, other in zip(model.parameters(), rounded.parameters(), strict=True):
        assert torch.equal(_whole(own.grad, group), other.grad.float())


@pytest.mark.parametrize("name", ["mamba", "mamba2", "mamba3-mimo-norm"])
def test_fsdp_in_mixed_precision(name, on_ranks):
    on_ranks(2, _mixed_precision, name)


def _s5_in_mixed_precision(group):
    mesh, x = DeviceMesh.from_group(group, "cpu"), tokens(2, 20).bfloat16()
    policy = MixedPrecisionPolicy(torch.bfloat16, torch.float32)
    rounding, model = (torch.nn.Sequential(make("s5")) for _ in range(2))
    with pytest.raises(ValueError, match="log_dt has been rounded"):
        fully_shard(rounding, mesh=mesh, mp_policy=policy)(x)
    fully_shard(model[0], mesh=mesh)
    assert torch.equal(fully_shard(model, mesh=mesh, mp_policy=policy)(x), make("s5")(x))


def test_s5_under_fsdp_is_refused_unless_it_stays_in_float32(on_ranks):
    on_ranks(2, _s5_in_mixed_precision)


def test_example_under_torchrun():
    ranks, options = (3, []) if sampling.is_full_run else (2, ["--length", 63, "--steps", 100])
    launcher = ["-m", "torch.distributed.run", "--nproc-per-node", ranks]
    meeting = ["--local-addr=127.0.0.1", "--rdzv-backend=c10d", "--rdzv-endpoint=127.0.0.1:0"]
    script = ROOT / "examples" / "context_parallel.py"
    command = [*launcher, *meeting, script, "--device", "cpu", *options]
    result = run_python(*command, GLOO_SOCKET_IFNAME="lo")
    assert result.returncode == 0, result.stderr
    first, *_, last = (line.split() for line in result.stdout.splitlines() if "loss" in line)
    assert float(last[-1]) < float(first[-1]) / 4
    assert "matches one process" in result.stdout
