"""Formatting of the commands' results on stdout."""

import sys
from collections.abc import Mapping
from typing import Any

import msgspec
from rich import box
from rich.console import Console
from rich.table import Table

from aggnn.evaluation.tables import TASK_NAMES, build_metrics_table, build_predicate_table

console = Console(highlight=False, markup=False, emoji=False, soft_wrap=True)


def print_line(text: str) -> None:
    """Print `text` and flush. The encoding is always UTF-8, which JSON requires."""
    sys.stdout.buffer.write(text.encode() + b"\n")
    sys.stdout.buffer.flush()


def print_json(value: Any) -> None:
    """Print `value` as one line of JSON."""
    print_line(msgspec.json.encode(value).decode())


def print_results(results: Mapping[str, Mapping[str, Any]], per_predicate: bool) -> None:
    """Print the `results` of `aggnn.evaluate`, with a table of each predicate's recall if `per_predicate` is true."""
    for task, result in results.items():
        baseline, seen_count = result["baseline"], result["seen_in_training"]
        columns = {"model": {name: result[name] for name in baseline}, "frequency baseline": baseline}
        if "paper" in result:
            columns["paper"] = result["paper"]
        title = f"{TASK_NAMES[task]}, {result['images']:,} images of the {result['split']} split"
        console.print(build_metrics_table(title, columns), soft_wrap=False)
        seen_text = "unknown" if seen_count is None else f"{seen_count:,}"
        console.print(f"images seen in training: {seen_text}; images left out: {result['images_left_out']:,}")
        if result["unknown_relations"]:
            console.print(f"relations missed because the run lacks one of their names: {result['unknown_relations']:,}")
        intervals = (f"{name} {low:.1f} to {high:.1f}" for name, (low, high) in result["interval"].items())
        console.print("95% intervals: " + ", ".join(intervals))
        gain, pruned_percent = result["R@50_over_baseline"], result["true_pairs_lost"]
        console.print("R@50 over the baseline: {mean:+.1f} ({low:+.1f} to {high:+.1f})".format(**gain))
        console.print(f"pruning kept {result['pairs_kept']:.1f}% of pairs and lost {pruned_percent:.1f}% of true ones")
        if "mAP@50" in result:
            console.print(f"the detector's mAP@50: {result['mAP@50']:.2f}")
        if per_predicate:
            console.print(build_predicate_table(result["per_predicate"]), soft_wrap=False)
        console.print()
    if "rank_error" in result:  # the same in every task
        console.print(f"the embedding's error against full rank, on one batch: {result['rank_error']:.1e}")


def print_summary(summary: Mapping[str, Any]) -> None:
    """Print the `summary` of a dataset, and its box problems."""
    console.print("{format} layout, {classes:,} classes, {predicates:,} predicates".format(**summary))
    table = Table("split", box=box.SIMPLE_HEAD, pad_edge=False)
    for column in ("images", "boxes", "relations"):
        table.add_column(column, justify="right")
    for split, counts in summary["splits"].items():
        table.add_row(split, *(f"{count:,}" for count in counts.values()))
    console.print(table)
    for problem in summary.get("faults", ()):
        console.print(problem)
