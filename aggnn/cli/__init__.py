"""The entry point of the `aggnn` command: logging, error messages and the exit status."""

import logging
import sys

import typer

from aggnn.cli.commands import app
from aggnn.errors import InputError, TrainingInterruptedError
from aggnn.runtime.device_config import translate_memory_errors
from aggnn.runtime.prefetch import stderr_console

logger = logging.getLogger("aggnn")


class _StderrHandler(logging.Handler):
    """Prints each record as one line on stderr. Warnings and errors start with their level."""

    def emit(self, record: logging.LogRecord) -> None:
        prefix = f"{record.levelname.lower()}: " if record.levelno >= logging.WARNING else ""
        text = " ".join(record.getMessage().splitlines())
        stderr_console.print(prefix + text.encode(errors="backslashreplace").decode())


def run_cli(arguments: list[str]) -> int:
    """Run `aggnn` with `arguments` and return the exit status. An error that the user can fix is logged as one line."""
    logger.addHandler(handler := _StderrHandler())
    logger.setLevel(logging.INFO)
    logging.getLogger("huggingface_hub.utils._http").setLevel(logging.ERROR)  # it logs two lines per retry
    try:
        with translate_memory_errors("close other programs, or use one with more memory"):
            return typer.main.get_command(app).main(arguments or ["--help"], "aggnn", standalone_mode=False) or 0
    except typer.TyperException as error:
        logger.error("%s; see --help", error.format_message().rstrip("."))
        return 2
    except InputError as error:
        logger.error("%s", error)
        return 1
    except TrainingInterruptedError as error:
        logger.warning("%s", error)
        return 128 + error.signal
    except OSError as error:
        logger.error("%s", f"{error.filename}: {error.strerror}" if error.filename else error)
        return 1
    finally:
        logger.removeHandler(handler)


def main() -> None:
    """Run the command in `sys.argv`, and exit with its status."""
    sys.exit(run_cli(sys.argv[1:]))
