"""The table of commands. Each imports its dependencies when it runs, so that no command loads another's libraries."""

from collections import Counter
from importlib.metadata import version
from typing import Annotated, Any

import typer
from typer.core import TyperGroup

from aggnn.cli import data, demo, evaluate, export, info, predict, printing, train


class _CommandGroup(TyperGroup):
    """Rejects a repeated option in any command, unless it takes a list. Typer would keep only its last value."""

    def resolve_command(self, ctx: Any, args: list[str]) -> tuple[str | None, Any, list[str]]:
        name, command, arguments = super().resolve_command(ctx, args)
        if command is not None:
            _, _, parameters = command.make_parser(command.context_class(command, ctx, name)).parse_args([*arguments])
            for parameter, count in Counter(parameters).items():
                if count > 1 and not parameter.multiple:
                    option = "/".join([*parameter.opts, *parameter.secondary_opts])
                    ctx.fail(f"{option} was passed {count} times, but accepts only one value")
        return name, command, arguments


def _print_version(is_requested: bool) -> None:
    if is_requested:
        printing.print_line(f"aggnn {version('aggnn')}")
        raise typer.Exit


_Version = Annotated[bool, typer.Option("--version", callback=_print_version, is_eager=True, help="Print the version.")]


def _parse_global_options(_: _Version = False) -> None:
    """Generate scene graphs from images, and train and evaluate the models that do so.

    Results go to standard output, and progress to standard error. Invalid input ends with one line that starts with
    `error:`. The exit status is then 1, or 2 for an invalid command line. `--classes` and `--task` may be repeated, and
    their values accumulate. Repeating any other option is an error.
    """


app = typer.Typer(cls=_CommandGroup, callback=_parse_global_options, add_completion=False, rich_markup_mode=None)
app.command("predict")(predict.predict_graphs)
app.command("train")(train.train_run)
app.command("eval")(evaluate.evaluate_run)
app.command("score")(evaluate.score_predictions)
app.command("inspect")(data.inspect_dataset)
app.command("prepare")(data.prepare_dataset)
app.command("export")(export.export_run)
app.command("label-config")(export.print_labeling_config)
app.command("demo")(demo.run_demo)
app.command("info")(info.check_backends)
