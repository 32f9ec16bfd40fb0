"""The flags. Those that default to None leave the choice to the study file, or to the library's default."""

from pathlib import Path
from typing import Annotated, Any

from typer import Option


def flag(help: str, *names: str, metavar: str = "NAME") -> Any:
    return Option(*names, help=help, metavar=metavar, show_default=False)


Model = Annotated[str, Option(help="A Hub name or a folder.", metavar="NAME")]
Models = Annotated[list[str] | None, flag("A Hub name or a folder; repeatable. Default: gpt2.", "--model")]
Revision = Annotated[str | None, flag("A Hub branch, tag or commit of the model.")]
Revisions = Annotated[
    list[str] | None, flag("Run each model at this Hub branch, tag or commit; repeatable.", "--revision")
]
Texts = Annotated[
    str | None, flag("A file, '-' for standard input, 'wikitext2', or by default 'sample'.", metavar="SOURCE")
]
PairsFile = Annotated[
    str | None, flag("Your own pairs: a file with columns clean and perturbed, or '-'.", metavar="FILE")
]
Clean = Annotated[str | None, flag("The pairs' column of clean texts.")]
Perturbed = Annotated[str | None, flag("The pairs' column of perturbed texts.")]
Correct = Annotated[str | None, flag("The pairs' column of correct answers.")]
Incorrect = Annotated[str | None, flag("The pairs' column of incorrect answers.")]
TaskFile = Annotated[
    str | None,
    flag("Questions with answers: a file, '-', or 'sample'. Only the question is perturbed.", metavar="FILE"),
]
Template = Annotated[
    str | None, flag(r"The text around {question}; \n is a line break. Default: the question alone.", metavar="TEXT")
]
Chat = Annotated[bool, Option("--chat", help="Put each question into the model's chat template.")]
System = Annotated[str | None, flag("The chat's system prompt.", metavar="TEXT")]
FewShot = Annotated[Path | None, flag("A text file of examples, put before every question.", metavar="FILE")]
Question = Annotated[str | None, flag("The task's column of questions.")]
Answer = Annotated[str | None, flag("The task's column of answers.")]
Choices = Annotated[list[str] | None, flag("The task's column of choices, or repeated, the column of each choice.")]
NoChoices = Annotated[bool, Option("--no-choices", help="Have the model write its answers, and not choose them.")]
AnswerAs = Annotated[str | None, flag("Read the answers as index, index_from_1, letter or text.")]
Edits = Annotated[int | None, flag("Make exactly this many edits in each text, in place of a rate.", metavar="N")]
Only = Annotated[str | None, flag("Edit only this word, or with {COLUMN} each row's own.", metavar="WORD")]
OnlyPattern = Annotated[str | None, flag("Edit only what this regular expression matches.", metavar="REGEX")]
Marks = Annotated[
    list[str] | None,
    flag("Name a position, as END=-1, S2=John or S2={COLUMN}; repeatable.", "--mark", metavar="NAME=PLACE"),
]
Broken = Annotated[bool, Option("--broken", help="Patch only the questions that the perturbation broke.")]
N = Annotated[int | None, flag("Use a seeded sample of this many passages. Default: all.", "--n", metavar="N")]
Column = Annotated[str | None, flag("The column that holds the passages.")]
Kinds = Annotated[
    list[str] | None,
    flag(
        "char, typo, token, shuffle, word, synonym, delete, insert, swap, case, space, homoglyph or split; repeatable.",
        "--perturbation",
    ),
]
Rates = Annotated[
    list[float] | None, flag("A fraction from 0 to 1; repeatable. Default: 0.3.", "--rate", metavar="RATE")
]
Protocol = Annotated[str | None, flag("aligned (the default) or paper.")]
Seed = Annotated[int | None, flag("Seeds the random tokens that are scored. Default: 0.", metavar="N")]
Seeds = Annotated[list[int] | None, flag("Seeds the perturbations; repeatable. Default: 0.", "--seed", metavar="N")]
MaxTokens = Annotated[
    int | None, flag("Cut passages to this many tokens. Default: 128; own pairs and tasks are not cut.", metavar="N")
]
Metrics = Annotated[
    list[str] | None,
    flag(
        "The metric of sweeps and circuits: kl (the default, except for a task), nll, clean_nll, divergence, "
        "generation_divergence, logit_diff or answer_logprob; repeatable.",
        "--metric",
    ),
]
Method = Annotated[str | None, flag("Patching method: exact (the default), attribution, integrated or screened.")]
Steps = Annotated[int | None, flag("How many gradients 'integrated' averages. Default: 5.", metavar="N")]
Generate = Annotated[int | None, flag("Tokens of greedy continuation; 0 skips them. Default: 32.", metavar="N")]
Folder = Annotated[Path, Option(help="The study's folder. Running again resumes.", metavar="DIR")]
TableFile = Annotated[Path | None, flag("Save as .csv, .parquet or .jsonl.", metavar="FILE")]
Device = Annotated[str | None, flag("cpu, cuda, cuda:1 or mps. Default: TransformerLens's choice.")]
Dtype = Annotated[str | None, flag("float32 (the default), bfloat16 or float16.")]
Engine = Annotated[str | None, flag("auto (the default), hooks or fused.")]
Precision = Annotated[str | None, flag("auto (the default), or float32 for no reduced-precision path.")]
MemoryGb = Annotated[float | None, flag("Memory for activations, which sets the batch sizes.", metavar="GB")]
Trust = Annotated[bool, Option("--trust-remote-code", help="Run a model's own code.")]
Workers = Annotated[int | None, flag("Start this many Dask workers, one per GPU where there are GPUs.", metavar="N")]
Scheduler = Annotated[str | None, flag("Use the workers of this Dask scheduler.", metavar="ADDRESS")]
DryRun = Annotated[bool, Option("--dry-run", help="Print the plan and a measured time estimate, and stop.")]
Progress = Annotated[bool, Option(help="Show progress.")]
