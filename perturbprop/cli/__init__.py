"""The command line: a thin layer over the Python calls. Nothing heavy is imported until a command runs."""

import os
import sys
import warnings

import typer

from perturbprop.analyses.registry import ANALYSES
from perturbprop.cli import paper_command, study_commands, table_commands
from perturbprop.cli.terminal import say
from perturbprop.errors import InputError
from perturbprop.framework.commands import StudyCommand, TableCommand

# These are the exit statuses. The parser itself gives 130 for an interruption.
_FAILED = 1
_BAD_INPUT = 2


def _build_app() -> typer.Typer:
    built = typer.Typer(
        help="How input perturbations propagate through a language model: behavior, geometry and attention heads.",
        add_completion=False,
        rich_markup_mode=None,
        pretty_exceptions_enable=False,
        context_settings={"help_option_names": ["-h", "--help"]},
    )
    built.command()(study_commands.run)
    for analysis in ANALYSES.values():
        match analysis.command:
            case StudyCommand() as command:
                built.command(command.name, help=command.help)(study_commands.for_analysis(analysis, command))
            case TableCommand() as command:
                built.command(command.name, help=command.help)(table_commands.for_analysis(command))
    built.command()(table_commands.perturb)
    built.command()(study_commands.report)
    built.command()(paper_command.reproduce)
    return built


app = _build_app()


def main(arguments: list[str] | None = None) -> None:
    """Runs a command, prints any error as one line, and exits. docs/cli.md lists the exit statuses."""
    os.environ.setdefault("HF_HUB_DISABLE_PROGRESS_BARS", "0" if sys.stderr.isatty() else "1")
    os.environ.setdefault("HF_HUB_VERBOSITY", "error")
    os.environ.setdefault("TRANSFORMERS_VERBOSITY", "error")
    if arguments is None:
        arguments = sys.argv[1:]
    try:
        with warnings.catch_warnings():
            warnings.showwarning = lambda message, *_, **__: say(f"Warning: {message}", error=True)
            status = app(arguments or ["--help"], prog_name="perturbprop", standalone_mode=False)
    except InputError as error:
        say(f"Error: {error}", error=True)
        status = _BAD_INPUT
    except Exception as error:
        if hasattr(error, "format_message"):  # the parser's own error, whose class Typer keeps private
            say(f"Error: {error.format_message().rstrip('.')}. See --help.", error=True)
            status = _BAD_INPUT
        elif os.environ.get("PERTURBPROP_DEBUG"):
            raise
        else:
            say(f"Failed: {type(error).__name__}: {error} (PERTURBPROP_DEBUG=1 shows the traceback)", error=True)
            status = _FAILED
    sys.exit(status or 0)
