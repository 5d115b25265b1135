import dataclasses
import json

import cliffs
import harness
import pytest
import report
import run
import suite_host
import suite_models
import suite_training
import timing
import torch
from results import BOTH, FORWARD, OURS, Row, Run
from support import ROOT
from support.processes import run_forked


@pytest.fixture(autouse=True)
def small_and_on_one_thread(monkeypatch):
    """Threads that wait for each other take minutes while other tests keep the processors busy."""
    set_num_threads, before = torch.set_num_threads, torch.get_num_threads()
    set_num_threads(1)
    monkeypatch.setattr(torch, "set_num_threads", lambda count: None)
    monkeypatch.setattr(suite_models, "LAYERS", 2)
    monkeypatch.setattr(suite_models, "VOCABULARY", 256)
    yield
    set_num_threads(before)


@pytest.mark.parametrize(
    ("suite", "case"),
    [
        ("selective_scan", "scan-cpu-small"),
        ("chunk_scan", "ssd-cpu-small"),
        ("mamba3", "mamba3-cpu-small"),
        ("mamba3", "mamba3-cpu-small-layer"),
        ("state_update", "step-cpu-mamba2"),
        ("causal_conv1d", "conv-cpu-channel-last"),
        ("rms_norm", "norm-cpu"),
        ("linear_scan", "linear-cpu-small"),
        ("s5", "s5-cpu-small"),
        ("gamma", "gamma-cpu-small"),
        ("hybrid", "hybrid-silu-and-mul-cpu"),
        ("context", "context-ssd-cpu"),
        ("models", "decode-cpu-mamba2"),
        ("host", "host-chunk-scan"),
        ("serving", "serve-drafts-tiny-5-float32"),
        ("serving", "serve-deferred-drafts-tiny-5-float32"),
    ],
)
def test_run_writes_its_table_and_json(tmp_path, capsys, suite, case):
    run.main([case, "--device", "cpu", "--seconds", "0.01", "--output", str(tmp_path)])
    assert f"| {case} |" in capsys.readouterr().out
    rows = Run.load(tmp_path / f"{suite}-cpu.json").rows
    ours = [row for row in rows if row.implementation == OURS]
    has_backward = suite not in ("state_update", "models", "serving")
    assert [row.direction for row in ours] == [FORWARD] + [BOTH] * has_backward
    assert all(row.wall_us > 0 and row.worst_error < 2e-4 for row in ours)
    assert all(row.errors for row in rows)


@pytest.mark.parametrize("model", ["vim", "vmamba", "packed-mamba2", "nemotron-h"])
@pytest.mark.parametrize("dtype", ["float32", "bfloat16"])
def test_a_model_trains_end_to_end(model, dtype):
    (case,) = [c for c in suite_training.cases() if c.name == f"train-cpu-{model}-{dtype}"]
    for trial in case.trials():
        assert all(0 < error <= bound for error, bound in trial.errors().values())


def test_the_time_without_products_leaves_them_out():
    matrix = torch.ones(1, 768, 768)

    def product():
        return matrix @ matrix

    whole = timing.min_time(product, 0)
    assert 0 < timing.time_without_products(product, "cpu", repeats=3) < whole / 2


def test_host_cost_is_in_calls_of_attention():
    cases = [case for case in suite_host.cases() if case.device == "cpu"]
    rows = [row for case in cases for row in harness.measure(case, 0)]
    forward, both = report.compare(rows, FORWARD), report.compare(rows, BOTH)
    assert len(forward) == 6 and set(both) == {name for name in forward if "step" not in name}
    for comparison in [*forward.values(), *both.values()]:
        (unit,) = comparison.baselines
        assert unit.implementation == "scaled_dot_product_attention"
        assert comparison.ratio == pytest.approx(comparison.ours.wall_us / unit.wall_us)


def measure_with_error(implementation, error, call):
    trial = harness.Trial(implementation, FORWARD, call, lambda: {"y": (error, 2e-5)})
    return list(harness.measure(harness.Case("case", "cpu", "", lambda: iter([trial])), 0))


@pytest.mark.parametrize(("implementation", "error"), [(OURS, 1e-3), ("baseline", 0.5)])
def test_wrong_result_is_not_timed(implementation, error):
    with pytest.raises(SystemExit, match="y is off by"):
        measure_with_error(implementation, error, pytest.fail)


def test_known_fault_excuses_only_its_own_result():
    errors = {"drate": (0.5, 2e-5), "dx": (0.5, 2e-5)}
    trial = harness.Trial("baseline", FORWARD, pytest.fail, lambda: errors, known_faults=("drate",))
    with pytest.raises(SystemExit, match="dx is off by"):
        list(harness.measure(harness.Case("case", "cpu", "", lambda: iter([trial])), 0))


def test_less_precise_baseline_is_timed_beside_its_error():
    rows = [*measure_with_error(OURS, 1e-6, dict), *measure_with_error("baseline", 3e-3, dict)]
    assert "1.0e-06 / 3.0e-03" in report.tables(rows)


def test_table_compares_with_the_fastest_baseline_and_the_roofline():
    rows = [
        Row("case", "", FORWARD, name, roofline_us=95, wall_us=time)
        for name, time in [(OURS, 100), ("slow", 900), ("fast", 250)]
    ]
    table = report.tables(rows)
    assert "2.50x" in table and "95%" in table and "error" not in table


def test_sweep_times_each_operator_layout_and_direction(tmp_path):
    options = ["--device", "cpu", "--types", "float32", "--lengths", "9", "--batches"]
    result = run_forked(ROOT / "benchmarks" / "sweep.py", *options, "--output", tmp_path / "out")
    assert result.returncode == 0, result.stderr
    points = [
        cliffs.Point(**json.loads(line)) for line in (tmp_path / "out").read_text().splitlines()
    ]
    assert len({(p.operator, p.series) for p in points if p.time_us > 0}) == 6 * 2 * 2


@pytest.mark.parametrize(
    ("changes", "words"),
    [
        ({}, None),
        ({"time_us": 250}, "2.1x the time per step of (1, 100)"),
        ({"length": 50, "time_us": 120, "peak_mib": 1}, "2.0x the time of (1, 100)"),
        ({"peak_mib": 16}, "4.0x the memory per step of (1, 100)"),
        ({"layout": "other", "length": 100}, "1.8x the time of channel-last"),
        ({"baseline_us": 100}, "1.10x the time of the baseline"),
    ],
)
def test_cliffs(changes, words):
    first = cliffs.Point("scan", FORWARD, "float32", "channel-last", 1, 100, 60, 2, 99)
    linear = dataclasses.replace(first, length=200, time_us=110, peak_mib=4, baseline_us=None)
    found = cliffs.find([first, dataclasses.replace(linear, **changes)])
    assert [line.partition(": ")[2] for line in found] == [words] * bool(words)
