"""vLLM's layers on our operators. Each step of a `Server` is checked against float64."""

import dataclasses
import random
from unittest import mock

import pytest
import torch
from support import each_dtype, vllm_layers
from support.vllm_layers import Settings
from support.vllm_server import Decode, Prefill, Server, by_engine, by_us

pytestmark = pytest.mark.every_case

MODES = {
    "mamba2": Settings(),
    "mamba2 with drafts": Settings(drafts=3),
    "replay": Settings(ring=16),
    "replay with drafts": Settings(ring=16, drafts=3),
    "short_conv": Settings("short_conv", width=3),
    "short_conv with drafts": Settings("short_conv", width=3, drafts=2),
}
each_mode = pytest.mark.parametrize("mode", MODES)


@pytest.fixture
def serve(device, monkeypatch):
    def serve(mode, **changes):
        return Server(dataclasses.replace(MODES[mode], **changes), device, monkeypatch)

    return serve


def decodes_of(server, requests, draw):
    lengths = [draw.randint(1, 1 + server.settings.drafts) for _ in requests]
    return [Decode(r, n, draw.randint(1, n)) for r, n in zip(requests, lengths, strict=True)]


def run_traffic(server, steps):
    """Requests arrive, fresh or on a cached prefix, are prefilled in pieces, and decode."""
    draw = random.Random(0)
    decoding, waiting = [], [server.admit(), server.admit()]
    for step in range(steps):
        prefills = []
        if step % 3 == 0:
            lengths = [draw.choice([1, 2, 5, 19, 70]) for _ in waiting]
            places = [draw.choice([0, draw.randint(1, n)]) for n in lengths]
            prefills = list(map(Prefill, waiting, lengths, places))
        # Some requests sit a step out, and the others change rows.
        chosen = draw.sample(decoding, len(decoding) - (len(decoding) > 2))
        prefixes = server.step(decodes_of(server, chosen, draw), prefills, draw.choice([0, 3]))
        if prefills:
            decoding = [*decoding[:3], waiting[0]]
            waiting = [waiting[1], server.admit(prefixes[0] if prefixes else None)]


@each_mode
@each_dtype
def test_traffic(serve, mode, dtype):
    run_traffic(serve(mode, dtype=dtype), 30)


@pytest.mark.parametrize(
    ("mode", "changes"),
    [
        *((mode, {"layout": "DS"}) for mode in MODES),
        # With rings, such a page ends with 8 bytes of counters, and so misaligns the next.
        *((mode, {"pads_pages": False}) for mode in MODES),
        *((mode, {"ranks": 2}) for mode in ("mamba2", "replay with drafts", "short_conv")),
        ("mamba2", {"ranks": 2, "groups": 1}),
        ("mamba2", {"groups": 1, "width": 2, "activation": "swish"}),
        ("mamba2 with drafts", {"dtype": torch.bfloat16, "state_dtype": "float32"}),
        ("mamba2 with drafts", {"drafts": 11, "width": 5}),
        ("replay", {"dtype": torch.bfloat16, "state_dtype": "float16", "ring": 4}),
        ("replay", {"ring": 1}),
        ("replay", {"ring": 32, "states": 256}),
        ("replay with drafts", {"ring": 8, "drafts": 7}),
        ("replay with drafts", {"ring": 30, "drafts": 1}),
    ],
    ids=str,
)
def test_other_settings(serve, mode, changes):
    run_traffic(serve(mode, **changes), 10)


@each_mode
def test_a_request_resumes_from_a_checkpoint_at_any_token(serve, mode):
    server = serve(mode)
    assert server.layers[0].get_cache_checkpoint_alignment() == 1
    resumed = server.admit()
    server.step(prefills=[Prefill(resumed, 7)])
    rows = [Prefill(server.admit(), 70, place) for place in (1, 3, 0, 64, 69)]
    prefixes = server.step(prefills=[*rows, Prefill(resumed, 20, 2)])
    assert [len(prefix.inputs) for prefix in prefixes] == [1, 3, 64, 69, 9]
    server.step(prefills=[Prefill(server.admit(prefix), 5) for prefix in prefixes])


def test_replay_leaves_the_true_state_at_the_end_of_a_cached_block(serve):
    server = serve("replay", block=6)
    request = server.admit()
    server.step(prefills=[Prefill(request, 3)])
    for _ in range(2):
        server.step([Decode(request)])
        while len(request.inputs) % 6:
            server.step([Decode(request)], padding=1)
        server.step([Decode(server.admit(request))], [Prefill(server.admit(request), 4)])


def test_replay_writes_the_state_only_when_the_ring_is_full(serve):
    server = serve("replay", ring=4)
    request = server.admit()
    server.step(prefills=[Prefill(request, 3)])
    state, writes = server.layers[1].kv_cache[1][request.slots[0]], []
    for _ in range(8):
        before = state.clone()
        server.step([Decode(request)])
        writes.append(not torch.equal(state, before))
    assert writes == [False, False, False, True] * 2


@each_mode
def test_we_and_the_engine_s_kernels_take_turns_on_the_same_pages(serve, mode):
    """Each side reads the states, windows, checkpoints and rings that the other wrote."""
    server = serve(mode, ring=MODES[mode].ring and 4)
    server.need_triton()
    draw = random.Random(0)
    first, second = server.admit(), server.admit()
    (ours,) = server.step(prefills=[Prefill(first, 9, 5)])
    rows = [Prefill(server.admit(ours), 2), Prefill(second, 7, 4)]
    (theirs,) = server.step(prefills=rows, run=by_engine)
    server.step(prefills=[Prefill(server.admit(theirs), 2)])
    for run in (by_us, by_engine, by_us, by_engine, by_engine, by_us, by_engine, by_us, by_us):
        server.step(decodes_of(server, [first, second], draw), run=run)


def test_short_conv_agrees_with_the_engine_s_code_for_cpus(monkeypatch):
    """That code's prefill is plain torch. Its decoding, and Mamba-2's, need vLLM's libraries."""
    server = Server(MODES["short_conv"], "cpu", monkeypatch)
    monkeypatch.setattr(vllm_layers.short_conv.current_platform, "is_cpu", lambda: True)

    def by_both(layer, hidden, metadata):
        pages = server.pages[0]
        before = pages.clone()
        theirs = by_engine(layer, hidden, metadata)
        after = pages.clone()
        pages.copy_(before)
        ours = by_us(layer, hidden, metadata)
        torch.testing.assert_close(ours, theirs)
        assert torch.equal(pages, after)
        return ours

    requests = [server.admit(), server.admit()]
    for lengths in ([5, 1], [1, 9]):
        server.step(prefills=list(map(Prefill, requests, lengths)), run=by_both)
    assert server.layers[0].get_cache_checkpoint_alignment() == 1


def test_short_conv_takes_the_weight_that_the_engine_set_aside(serve):
    """On some CPUs the engine reorders the parameter itself."""
    server = serve("short_conv", width=4)
    conv = server.layers[0].conv
    plain = conv.weight.data
    conv._cpu_unpacked_conv_weight = plain[:, 0]

    def with_reordered_weight(layer, hidden, metadata):
        conv.weight.data = plain.flip(0)
        output = by_us(layer, hidden, metadata)
        conv.weight.data = plain
        return output

    server.step(prefills=[Prefill(server.admit(), 5)], run=with_reordered_weight)


@pytest.mark.parametrize("mode", ["mamba2", "replay", "short_conv"])
def test_padded_rows_may_have_no_token(serve, mode):
    server = serve(mode)
    request = server.admit()
    server.step(prefills=[Prefill(request, 3)])

    def with_one_token(layer, hidden, metadata):
        metadata.num_decode_tokens = 1
        return by_us(layer, hidden[:1], metadata)

    for _ in range(2):
        server.step([Decode(request)], padding=2, run=with_one_token)


def test_the_gate_may_have_a_projection_of_its_own(serve):
    """The engine splits the projection if its parts are quantised differently."""
    server = serve("mamba2")
    (layer,) = server.layers

    def project(hidden):
        return layer.in_proj(hidden)[0].tensor_split([layer.tped_intermediate_size], 1)

    layer._project_in, layer.in_proj_groups = project, [("z",), ("x", "B", "C", "dt")]
    run_traffic(server, 4)


@each_mode
def test_the_run_that_measures_memory_has_no_metadata(serve, mode):
    server = serve(mode)
    before = server.pages[0].clone()
    hidden = torch.randn(5, vllm_layers.HIDDEN, device=server.device)
    assert vllm_layers.call(server.layers[0], hidden, None).shape == hidden.shape
    assert torch.equal(server.pages[0], before)


class ValuesStayOnTheDevice(torch.utils._python_dispatch.TorchDispatchMode):
    """Refuses the operators that make a GPU wait for the host, and lists the others."""

    def __init__(self):
        super().__init__()
        self.names = []

    def __torch_dispatch__(self, operator, types, args=(), kwargs=None):
        waits = {torch.Tag.data_dependent_output, torch.Tag.dynamic_output_shape}
        assert not waits & set(operator.tags), operator
        self.names.append(operator.name())
        return operator(*args, **(kwargs or {}))


@each_mode
def test_decoding_reads_no_value_on_the_host_and_copies_no_state(serve, mode):
    server = serve(mode)
    request = server.admit()
    server.step(prefills=[Prefill(request, 3)])

    def watched(layer, hidden, metadata):
        name = "conv_ssm_forward" if server.settings.kind == "mamba2" else "forward_cuda"
        method, watcher = getattr(layer, name), ValuesStayOnTheDevice()

        def in_watcher(**arguments):
            with watcher, mock.patch.multiple(torch.Tensor, tolist=None, numpy=None, cpu=None):
                return method(**arguments)

        # The first layer of a group launches the engine's planner, which an interpreter may run.
        if server.is_plain_replay and layer is server.layers[0]:
            return by_us(layer, hidden, metadata)
        setattr(layer, name, in_watcher)
        output = by_us(layer, hidden, metadata)
        ours = [name for name in watcher.names if name.startswith("ssm_cuda::")]
        assert len(ours) == (2 if server.settings.kind == "mamba2" else 1)
        assert not [name for name in watcher.names if "index" in name or "clone" in name]
        return output

    server.step([Decode(request)], padding=2, run=watched)


@each_mode
def test_decoding_in_a_cuda_graph(cuda, mode, monkeypatch):
    """One graph of four rows serves batches of other sizes, slots and lengths."""
    server = Server(MODES[mode], cuda, monkeypatch)
    requests = [server.admit() for _ in range(4)]
    server.step(prefills=[Prefill(request, 5) for request in requests])
    most = 1 + server.settings.drafts
    full = [Decode(request, most) for request in requests]
    server.step(full)
    fixed = server.metadata(full)
    inputs = torch.zeros(4 * most, vllm_layers.HIDDEN, device=cuda)
    graphs = {layer: torch.cuda.CUDAGraph() for layer in server.layers}
    outputs = {}
    for layer, graph in graphs.items():
        with torch.cuda.graph(graph):
            outputs[layer] = by_us(layer, inputs, fixed)

    def replay(layer, hidden, metadata):
        if layer is server.layers[0]:
            for name, value in vars(metadata).items():
                if torch.is_tensor(value):
                    getattr(fixed, name).copy_(value)
            inputs[: len(hidden)] = hidden[: len(inputs)]
        graphs[layer].replay()
        return outputs[layer]

    draw = random.Random(0)
    for _ in range(30):
        chosen = draw.sample(requests, draw.randint(1, 4))
        server.step(decodes_of(server, chosen, draw), padding=4 - len(chosen), run=replay)
