"""The command line: a thin layer over the Python calls. Nothing heavy is imported until a command runs."""

import os
import sys
import warnings

import typer

from perturbprop.cli import commands
from perturbprop.cli.terminal import say
from perturbprop.errors import InputError

app = typer.Typer(
    help="How input perturbations propagate through a language model: behavior, geometry and attention heads.",
    add_completion=False,
    rich_markup_mode=None,
    pretty_exceptions_enable=False,
    context_settings={"help_option_names": ["-h", "--help"]},
)
for name in ("run", "patch", "circuit", "perturb", "heads", "report", "reproduce"):
    app.command()(getattr(commands, name))


def main(arguments: list[str] | None = None) -> None:
    """Exit status: 0 done, 1 a model or the run failed, 2 bad input, 130 interrupted."""
    os.environ.setdefault("HF_HUB_DISABLE_PROGRESS_BARS", "0" if sys.stderr.isatty() else "1")
    for library in ("HF_HUB", "TRANSFORMERS"):
        os.environ.setdefault(f"{library}_VERBOSITY", "error")
    arguments = sys.argv[1:] if arguments is None else arguments
    try:
        with warnings.catch_warnings():
            warnings.showwarning = lambda message, *_, **__: say(f"Warning: {message}", error=True)
            status = app(arguments or ["--help"], prog_name="perturbprop", standalone_mode=False)
    except InputError as error:
        say(f"Error: {error}", error=True)
        status = 2
    except Exception as error:
        if hasattr(error, "format_message"):  # the parser's own
            say(f"Error: {error.format_message().rstrip('.')}. See --help.", error=True)
            status = 2
        elif os.environ.get("PERTURBPROP_DEBUG"):
            raise
        else:
            say(f"Failed: {type(error).__name__}: {error} (PERTURBPROP_DEBUG=1 shows the traceback)", error=True)
            status = 1
    sys.exit(status or 0)
