"""The flags that every command that runs a study has, declared once."""

import inspect
from collections.abc import Callable

from perturbprop.cli import options as o


def _what_to_measure(
    models: o.Models = None,
    revisions: o.Revisions = None,
    texts: o.Texts = None,
    pairs: o.PairsFile = None,
    clean: o.Clean = None,
    perturbed: o.Perturbed = None,
    correct: o.Correct = None,
    incorrect: o.Incorrect = None,
    task: o.TaskFile = None,
    template: o.Template = None,
    chat: o.Chat = False,
    system: o.System = None,
    few_shot: o.FewShot = None,
    question: o.Question = None,
    answer: o.Answer = None,
    choices: o.Choices = None,
    no_choices: o.NoChoices = False,
    answer_as: o.AnswerAs = None,
    marks: o.Marks = None,
    n: o.N = None,
    column: o.Column = None,
    perturbations: o.Kinds = None,
    rates: o.Rates = None,
    edits: o.Edits = None,
    only: o.Only = None,
    only_pattern: o.OnlyPattern = None,
    protocol: o.Protocol = None,
    seeds: o.Seeds = None,
    max_tokens: o.MaxTokens = None,
    generate: o.Generate = None,
    metrics: o.Metrics = None,
    broken: o.Broken = False,
) -> None: ...


def _how_to_run(
    device: o.Device = None,
    dtype: o.Dtype = None,
    engine: o.Engine = None,
    precision: o.Precision = None,
    memory_gb: o.MemoryGb = None,
    trust_remote_code: o.Trust = False,
    workers: o.Workers = None,
    scheduler: o.Scheduler = None,
    dry_run: o.DryRun = False,
    progress: o.Progress = True,
) -> None: ...


def study_command(command: Callable[..., int]) -> Callable[..., int]:
    """List the shared flags around the command's own. It receives them in its `**flags`."""
    parameters = [
        parameter.replace(kind=parameter.KEYWORD_ONLY)
        for function in (_what_to_measure, command, _how_to_run)
        for parameter in inspect.signature(function).parameters.values()
        if parameter.kind != parameter.VAR_KEYWORD
    ]
    command.__signature__ = inspect.Signature(parameters)  # type: ignore[attr-defined]
    return command
