"""The benchmarks' own logic, at sizes too small to time."""

import weakref
from functools import partial

import pytest
import torch

pytest.importorskip("triton")

from aggnn.kernels.launch_configs import get_launch_configs
from aggnn.ops.backends.dispatch import force_backend
from aggnn.ops.backends.reference import REFERENCE, ReferenceBackend
from bench import gpu_check, report, test_operators, tune, workloads
from bench.results import Result, Run
from bench.workloads import Case, build_workload, check_results

CPU = torch.device("cpu")


@pytest.fixture(autouse=True)
def small_shapes(monkeypatch):
    monkeypatch.setattr(workloads, "HEAD_WIDTH", 8)
    monkeypatch.setitem(workloads.SHAPES, "1x64", (4,))
    monkeypatch.setitem(workloads.SHAPES, "ragged", (3, 5, 2))


@pytest.mark.parametrize("operator, shape", [("step", "ragged"), ("encoder", "ragged"), ("head", "1x64")])
def test_eager_baseline_matches_reference(operator, shape):
    case = Case(operator, shape, "float32", True, hidden=8)
    with force_backend(REFERENCE):
        eager, ours = (
            x.pack_results(x.run_passes(True))
            for x in (build_workload(case, name, CPU) for name in ("eager", "reference"))
        )
    check_results(case, eager, ours)
    with pytest.raises(AssertionError, match="relative errors"):
        check_results(case, [*eager[:-1], 1.01 * eager[-1]], ours)


@pytest.mark.parametrize("subnodes", [None, 32])
@pytest.mark.parametrize("baseline", workloads.FACTORED)
def test_factored_baseline_matches_encoder(baseline, subnodes, monkeypatch):
    monkeypatch.setattr(torch, "compile", lambda function, **_: function)
    case = Case("encoder", "ragged", "float32", True, hidden=8)
    baseline_results, ours = (
        x.pack_results(x.run_passes(True))
        for x in (build_workload(case, name, CPU, 16, subnodes) for name in (baseline, "ours"))
    )
    check_results(case, baseline_results, ours)


def test_speedup_compares_equal_approximations():
    case = Case("encoder", "8x25", "float32", True)
    times = [
        (workloads.BASELINE, 16, 32, 3),
        (workloads.BASELINE, 16, None, 10),
        ("ours", 16, None, 2),
        ("ours", None, None, 9),
    ]
    results = [Result(case, name, rank, seconds, 0, subnodes) for name, rank, subnodes, seconds in times]
    assert [Run("", "", results).compute_speedup(x, workloads.BASELINE) for x in results[2:]] == [5, None]


def test_out_of_memory_skip_releases_tensors(monkeypatch):
    held = weakref.WeakSet()

    def raise_out_of_memory(*_):
        activations = torch.ones(1)
        held.add(activations)
        raise torch.OutOfMemoryError

    monkeypatch.setattr(test_operators, "measure_implementation", raise_out_of_memory)
    with pytest.raises(pytest.skip.Exception) as skipped:
        test_operators.test_speed(None, [], Case("step", "ragged", "float32", True), "eager", None, None)
    assert "does not fit" in skipped.value.msg and not held


def test_tuning_selects_fastest_correct_config(monkeypatch):
    fast, wrong = tune.SEARCH_SPACES["class_mix"][3][1:3]

    class Backend(ReferenceBackend):
        configs = get_launch_configs((9, 0))

        def mix_classes(self, mixes, x, out, transposed):
            super().mix_classes(mixes * (1 + 9 * (self.configs[2]["class_mix"] == wrong)), x, out, transposed)

    def time_call(call, device):
        config = Backend.configs[2]["class_mix"]
        return 1 if config == wrong else 2 if config == fast else 3

    monkeypatch.setattr(tune, "Case", partial(Case, hidden=8))
    monkeypatch.setattr(tune, "time_call", time_call)
    assert tune.tune_kernels(Backend(), CPU, "ragged", "float32") == {"class_mix": fast}


def test_table_and_plot_compare_within_a_case():
    forward, training = (Case("encoder", "8x25", "float32", backward) for backward in (False, True))
    times = [(forward, "eager", 6), (training, "eager", 20), (training, "gemm", 8), (training, "reference", 4)]
    run = Run("a CPU", "torch", [Result(case, name, None, seconds, 10**6) for case, name, seconds in times])
    assert [cell.strip() for cell in run.format_table().splitlines()[-1].split("|")[3:9]] == [
        "4000",
        "5.00",
        "",
        "",
        "0.50",
        "1",
    ]
    assert [bar.get_width() for bar in report.plot_speedups([run]).axes[0].patches] == [5]


def test_gpu_check_continues_after_failure_and_timeout(tmp_path, monkeypatch):
    monkeypatch.setattr(gpu_check, "_GRACE_PERIOD", 0.2)
    steps = [
        gpu_check.Step("hangs", 1, ["timeit", "import time; time.sleep(99)"]),
        gpu_check.Step("fails", 29, ["timeit", "1 / 0"]),
        gpu_check.Step("works", 30, ["timeit", "-n1", "-r1", "print('| a | table |')"]),
    ]
    results = gpu_check.run_steps(steps, 40, tmp_path)
    assert [result.status for result in results] == ["timeout", "FAILED", "passed"]
    text = gpu_check.format_report("A GPU", results)
    assert "ZeroDivisionError" in text and text.endswith("## works\n\n| a | table |\n")
