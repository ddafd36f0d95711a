"""End-to-end tests of the commands."""

import json
import shutil
import subprocess
import sys

import pytest
from PIL import Image


def test_demo_generalizes_to_the_test_split(aggnn_command, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    (tmp_path / "runs" / "demo").mkdir(parents=True)
    result = aggnn_command("demo")
    assert result.status == 0 and "frequency" in result.out
    out = tmp_path / "runs" / "demo-2"
    assert Image.open(out / "graph.png").width > 800
    metrics = json.loads(aggnn_command("eval", out, "--data", out / "shapes", "--json").out)
    assert metrics["predcls"]["R@50"] > 90 > 40 > metrics["predcls"]["baseline"]["R@50"]
    assert metrics["sgdet"]["R@50"] > 80 and metrics["sgdet"]["mAP@50"] > 80
    assert metrics["sgdet"]["true_pairs_lost"] < 5
    assert str(tmp_path) not in (out / "run.json").read_text()
    assert "new or empty directory" in aggnn_command("demo", "--out", out).get_error_line()


def test_score_reproduces_eval_metrics_from_saved_predictions(aggnn_command, stored_run, shapes_directory, tmp_path):
    arguments = "eval", stored_run, "--data", shapes_directory, "--json", "--save", tmp_path
    evaluated = json.loads(aggnn_command(*arguments).out)
    assert list(evaluated) == ["predcls", "sgcls", "sgdet"]
    for task, metrics in evaluated.items():
        scored = json.loads(
            aggnn_command("score", tmp_path / f"{task}.jsonl", "--data", shapes_directory, "--json").out
        )
        assert len(scored) == 18 and scored.items() <= metrics.items()
    assert "already exists" in aggnn_command(*arguments).get_error_line()


def test_eval_omits_zero_shot_recall_without_training_split(aggnn_command, stored_run, shapes_directory, tmp_path):
    shutil.copytree(shapes_directory / "test", tmp_path / "test")
    result = aggnn_command("eval", stored_run, "--data", tmp_path, "--task", "predcls", "--json")
    assert "zR@50" not in result.out and "R@50" in result.out and "zero-shot" in result.err


def test_eval_reports_rank_pruning_and_predicates(aggnn_command, stored_run, shapes_directory):
    def run_eval(*options):
        return aggnn_command("eval", stored_run, "--data", shapes_directory, "--task", "predcls", *options).out

    low, high, full = (json.loads(run_eval("--rank", rank, "--json"))["predcls"] for rank in (2, 7, "full"))
    assert low["rank_error"] > 10 * high["rank_error"] and "rank_error" not in full
    output = run_eval("--rank", 2, "--per-predicate", "--no-prune", "--balance", 0.5)
    for text in ("frequency", "95% intervals", "kept 100.0% of pairs", "left of", "against full rank"):
        assert text in output


@pytest.mark.parametrize("task", ["predcls", "sgdet"])
def test_score_matches_reference_evaluators(task, aggnn_command, sample_directory):
    result = aggnn_command(
        "score", sample_directory / "protocol" / f"{task}.jsonl", "--data", sample_directory / "vrd", "--json"
    )
    expected = json.loads((sample_directory / "protocol" / "expected.json").read_text())[task]
    assert {name: json.loads(result.out)[name] for name in expected} == pytest.approx(expected, abs=0.01)


def test_prepare_output_matches_reference_vg150(aggnn_command, sample_directory, tmp_path):
    raw, vocabulary = sample_directory / "vg_raw_v1.2", sample_directory / "vg150_vocabulary"
    prepared = aggnn_command("prepare", raw, "--out", tmp_path / "vg", "--clean", "cvg", "--vocabulary", vocabulary)
    assert prepared.status == 0 and "1,410" in prepared.out
    assert (
        aggnn_command("inspect", tmp_path / "vg", "--json").out
        == aggnn_command("inspect", sample_directory / "vg_h5", "--json").out
    )
    assert "4,886" in aggnn_command("inspect", sample_directory / "vrd").out


def test_info_checks_backends(aggnn_command):
    result = aggnn_command("info")
    assert result.status == 0 and "(default)" in result.out and "reference" in result.out and "WRONG" not in result.out


@pytest.mark.parametrize("arguments", [["fly"], ["train"], ["eval", "nowhere", "--data", "x"], ["inspect", "a\nb"]])
def test_invalid_command_prints_one_error_line(arguments, aggnn_command):
    result = aggnn_command(*arguments)
    assert result.err == result.get_error_line() + "\n" and not result.out


def test_help_and_inspect_import_no_model_library(shapes_directory):
    script = (
        "import sys, aggnn; first = set(sys.modules); import aggnn.cli, aggnn.evaluation.score;"
        f"aggnn.cli.run_cli(['--help']); aggnn.cli.run_cli(['inspect', {str(shapes_directory)!r}]);"
        "heavy = {'timm', 'torchvision', 'triton', 'accelerate', 'matplotlib', 'torch._dynamo'};"
        "print(heavy & set(sys.modules), {'typer', 'msgspec', 'PIL', 'h5py'} & first)"
    )
    assert subprocess.check_output([sys.executable, "-c", script], text=True).endswith("set() set()\n")
