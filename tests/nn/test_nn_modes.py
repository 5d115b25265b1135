"""Every layer gives its eager outputs, states and gradients however it is run.

Each case is a layer, a kind of cache and a change to one child. Checkpointing is tried on all the
cases. Inductor is slow, so it gets a seeded sample, or with `--full` all of them.
"""

import itertools
from typing import Any, NamedTuple

import pytest
import torch
from support import sampling
from support.children import CHILDREN, changed, hook, wrapper
from support.layers import assert_near, tokens
from torch.utils.checkpoint import checkpoint

from ssm_cuda import nn

pytestmark = pytest.mark.usefixtures("without_tf32")

LAYERS = (*CHILDREN, "s5", "gamma")
CACHES = ("none", "cache", "view")
BATCH, PREFIX, LENGTH = 2, 3, 5
CASES_IN_A_GRAPH = 4 if sampling.is_full_run else 2


class Case(NamedTuple):
    layer: str
    cache: str
    change: Any
    child: str

    def __str__(self):
        change = "plain" if self.change is None else self.change.__name__
        return "-".join(filter(None, [self.layer, self.cache, change, self.child]))


def cases_of(layer):
    """S5 and Gamma have no children, so the hook goes on the layer itself."""
    changes = itertools.product([hook, wrapper], CHILDREN.get(layer, []))
    for change, child in [(None, ""), *(list(changes) or [(hook, "")])]:
        yield from (Case(layer, cache, change, child) for cache in CACHES)


CASES = [case for layer in LAYERS for case in cases_of(layer)]


class Run:
    """One case's layer and cache, after a few tokens. A view is of a pool with other slots."""

    def __init__(self, case, device):
        self.case, self.layer = case, changed(case.layer, case.change, case.child, device)
        self.x = tokens(BATCH, LENGTH, device).requires_grad_()
        slots = {"none": 0, "cache": BATCH, "view": 7}[case.cache]
        self.pools = self.layer.allocate_inference_cache(slots, 0) if slots else ()
        self.params = nn.InferenceParams(0, BATCH, batch_size_offset=1)
        if case.cache == "view":
            for pool in self.pools:
                pool.fill_(0.5)
            self.params.key_value_memory_dict[0] = [pool[2:] for pool in self.pools]
        with torch.no_grad():
            self(tokens(BATCH, PREFIX, device, seed=4))
        self.params.seqlen_offset = PREFIX

    def __call__(self, x):
        if self.case.cache == "cache":
            return self.layer.step(x, *self.pools)[0]
        return self.layer(x, inference_params=self.params if self.case.cache == "view" else None)

    def results(self, outputs):
        learnt = {"x": self.x} | dict(self.layer.named_parameters())
        values = [*outputs, *(torch.view_as_real(p) if p.is_complex() else p for p in self.pools)]
        return dict(enumerate(values)) | {name: value.grad for name, value in learnt.items()}


def checkpointed(function, reentrant=False):
    return lambda *inputs: checkpoint(function, *inputs, use_reentrant=reentrant)


def compiled(function):
    """Without vector code, the C++ compiler takes a fraction of the time."""
    return torch.compile(function, fullgraph=True, dynamic=False, options={"cpp.simdlen": 1})


MODES = {
    "eager": lambda function: function,
    "checkpoint": checkpointed,
    "reentrant": lambda function: checkpointed(function, reentrant=True),
    "nested": lambda function: checkpointed(checkpointed(function), reentrant=True),
    "inductor": compiled,
    "checkpoint in inductor": lambda function: compiled(checkpointed(function)),
    "inductor in checkpoint": lambda function: checkpointed(compiled(function)),
}


def results_in(mode, cases, device):
    """Trains on a piece, and then decodes one token without gradients."""
    runs = [Run(case, device) for case in cases]

    def call_all(*inputs):
        return tuple(run(x) for run, x in zip(runs, inputs, strict=True))

    trained = MODES[mode](call_all)(*(run.x for run in runs))
    incoming = tokens(BATCH, LENGTH, device, seed=2)
    torch.autograd.backward(trained, [incoming] * len(runs))
    decode = compiled(call_all) if mode == "inductor" else call_all
    with torch.no_grad():
        decoded = decode(*(tokens(BATCH, 1, device, seed=3) for _ in runs))
    return [run.results(outputs) for run, *outputs in zip(runs, trained, decoded, strict=True)]


def assert_as_eager(mode, cases, device):
    torch.compiler.reset()
    found, expected = results_in(mode, cases, device), results_in("eager", cases, device)
    for case, *pair in zip(cases, found, expected, strict=True):
        try:
            assert_near(*pair)
        except AssertionError as error:
            pytest.fail(f"{case}: {error}")


def covering_sample(seed):
    """It has each layer with each cache, and each change with the convolution and another child.

    MIMO's output norm is left to a full run, since Inductor takes long over its C++.
    """

    def features(case):
        return {(case.layer, case.cache), (case.change, case.child == "conv1d")}

    return sampling.cover([case for case in CASES if "norm" not in case.layer], features, seed)


def pytest_generate_tests(metafunc):
    if "graph" not in metafunc.fixturenames:
        return
    seed = metafunc.config.getoption("--first-seed")
    cases = CASES if sampling.is_full_run else covering_sample(seed)
    starts = range(0, len(cases), CASES_IN_A_GRAPH)
    graphs = [cases[start : start + CASES_IN_A_GRAPH] for start in starts]
    metafunc.parametrize("graph", graphs, ids=lambda graph: " ".join(map(str, graph)))


@pytest.mark.parametrize("layer", LAYERS)
def test_eager_pieces_are_one_pass(layer, device):
    """The other tests compare with these runs. Only the rows of the batch may change in a pool."""
    cases = [case for case in cases_of(layer) if case.cache != "none"]
    pieces = [(PREFIX, 4), (LENGTH, 1), (1, 3)]
    text = torch.cat([tokens(BATCH, length, device, seed) for length, seed in pieces], 1)
    for case, results in zip(cases, results_in("eager", cases, device), strict=True):
        whole = changed(case.layer, case.change, case.child, device)(text)
        assert_near(torch.cat([results[0], results[1]], 1), whole[:, PREFIX:])
        assert all(gradient.any() for name, gradient in results.items() if isinstance(name, str))
        if case.cache == "view":
            others = results[2][[0, 1, 2, 5, 6]]
            assert ((others[..., 0] if layer == "s5" else others) == 0.5).all()


@pytest.mark.parametrize("mode", ["checkpoint", "reentrant", "nested"])
@pytest.mark.parametrize("layer", LAYERS)
def test_checkpointing(layer, mode, device):
    assert_as_eager(mode, list(cases_of(layer)), device)


@pytest.mark.costly(2)
@pytest.mark.parametrize("mode", [mode for mode in MODES if "inductor" in mode])
def test_inductor(mode, graph, device):
    assert_as_eager(mode, graph, device)
