"""Metric tables for the terminal. Every cell is a `Text`, so that rich never parses a user's names as markup."""

from collections.abc import Mapping, Sequence
from itertools import batched

from rich import box
from rich.console import Group
from rich.table import Table
from rich.text import Text

from aggnn.evaluation.recall import RECALL_KS

TASK_NAMES = {"predcls": "PredCls", "sgcls": "SGCls", "sgdet": "SGDet"}
_MAX_VALUE_COLUMNS = 5  # leaves 12 characters for each header in an 80-column terminal


def build_metrics_table(title: str, metrics_by_model: Mapping[str, Mapping[str, float]]) -> Group:
    """Build a table with a column for each model and a row for each metric, blank where a model lacks the metric.

    Models that do not fit in 80 characters continue in further tables.
    """
    metric_names = dict.fromkeys(name for metrics in metrics_by_model.values() for name in metrics)
    tables = []
    for models in batched(metrics_by_model, _MAX_VALUE_COLUMNS):
        tables.append(table := _create_table("", models))
        for name in metric_names:
            values = (metrics_by_model[model].get(name) for model in models)
            table.add_row(Text(name), *(Text("" if value is None else f"{value:.2f}") for value in values))
    return Group(Text(title, style="bold"), *tables)


def build_predicate_table(predicate_recalls: Mapping[str, Mapping[str, float]]) -> Table:
    """Build a table of `predicate_recalls`, the result of `Scorer.compute_predicate_recalls`."""
    table = _create_table("predicate", ["relations", *(f"R@{k}" for k in RECALL_KS)])
    for name, row in predicate_recalls.items():
        table.add_row(Text(name), Text(f"{row['relations']:,}"), *(Text(f"{row[f'R@{k}']:.2f}") for k in RECALL_KS))
    return table


def _create_table(name_header: str, value_headers: Sequence[str]) -> Table:
    table = Table(box=box.SIMPLE_HEAD, pad_edge=False)
    table.add_column(Text(name_header), overflow="fold")
    for header in value_headers:
        # Long names wrap, so that the values are never truncated.
        table.add_column(Text(header), justify="right", overflow="fold", min_width=6, max_width=12)
    return table
