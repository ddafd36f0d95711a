"""Rendering of the evaluation report: one self-contained HTML file, with no scripts and no network requests."""

from collections.abc import Mapping, Sequence

from jinja2 import Environment, PackageLoader, StrictUndefined


def render_report(title: str, sections: Sequence[Mapping[str, object]], top_k: int, recall_ks: Sequence[int]) -> str:
    """Render `report.html`, escaping all names.

    Args:
        title: The page title.
        sections: The data of each task. The comment at the top of the template lists its keys.
        top_k: The K of the headline recall and of the error analysis.
        recall_ks: The values of K in the metrics table.
    """
    loader = PackageLoader("aggnn.visualization", ".")
    jinja = Environment(loader=loader, autoescape=True, undefined=StrictUndefined, trim_blocks=True, lstrip_blocks=True)
    return jinja.get_template("report.html").render(title=title, sections=sections, top_k=top_k, recall_ks=recall_ks)
