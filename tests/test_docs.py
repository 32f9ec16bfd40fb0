"""The manual's examples and the notebooks run."""

import doctest
import inspect
import re
import shlex
from pathlib import Path

import nbformat
import pytest
import typer.main
from nbclient import NotebookClient
from plotly.graph_objects import Figure

import perturbprop as pp
from perturbprop.cli import app

ROOT = Path(__file__).parents[1]
PAGES = [ROOT / "README.md", *sorted((ROOT / "docs").glob("*.md"))]
COMMANDS = typer.main.get_command(app).commands


def examples(page, language):
    return re.findall(rf"```{language}\n(.*?)```", page.read_text("utf-8"), re.DOTALL)


@pytest.mark.hub
@pytest.mark.parametrize("page", [page for page in PAGES if examples(page, "python")], ids=lambda page: page.name)
def test_python_examples(page, tmp_path, monkeypatch):
    (tmp_path / "data").symlink_to(ROOT / "data")
    monkeypatch.chdir(tmp_path)
    monkeypatch.setattr(Figure, "show", lambda figure, **_: figure.to_json())
    names = {}
    for example in examples(page, "python"):
        exec(example, names)
    assert names["pp"] is pp


METHODS = ["from_texts", "from_tokens", "select", "mark", "with_answers", "retokenize"]
PUBLIC = [
    *(getattr(pp.Study, name) for name in ("from_toml", "run", "dry_run")),
    *filter(inspect.isfunction, (getattr(pp, name) for name in pp.__all__)),
    *(getattr(pp.Pairs, name) for name in METHODS),
]


@pytest.mark.parametrize("call", PUBLIC, ids=lambda call: call.__name__)
def test_every_public_call_is_documented(call):
    signature, text = inspect.signature(call), inspect.getdoc(call)
    assert set(
        re.findall(r"^    \**(\w+): ", text.split("Returns:")[0], re.MULTILINE)
    ) == signature.parameters.keys() - {"self"}
    assert "Returns:" in text or signature.return_annotation is None
    assert ">>> " in text


@pytest.mark.hub
def test_the_docstrings_examples_run(model, tmp_path, monkeypatch):
    (tmp_path / "data").symlink_to(ROOT / "data")
    monkeypatch.chdir(tmp_path)
    texts = ["Then John and Mary met, and John gave it to", "After a long walk in the park, Tom gave his coat to"]
    pairs = pp.perturb(model, texts, "swap", edits=1, only="gave").with_answers(" Mary", " John")
    for call in PUBLIC:
        names = {"pp": pp, "model": model, "texts": texts, "pairs": pairs}
        if call is pp.faithfulness:
            names["circuit"] = pp.find_circuit(model, pairs, verify=0)
        for example in doctest.DocTestParser().get_examples(call.__doc__):
            exec(example.source, names)
    assert (tmp_path / "propagation.html").exists()


def test_shell_examples_parse():
    text = "\n".join(example for page in PAGES for example in examples(page, "sh")).replace("\\\n", " ")
    lines = [shlex.split(line, comments=True) for line in text.splitlines() if line.startswith("perturbprop ")]
    assert {line[1] for line in lines} == COMMANDS.keys()
    for _, name, *arguments in lines:
        COMMANDS[name].make_context(name, arguments)


def named(text):
    """The whole names that start a span of code: `seed` does not stand for `seeds`, nor `--no-progress` for `--n`."""
    return {re.match(r"\[*([\w-]*)", code)[1] for code in re.findall("`([^`\n]+)`", text)}


def test_the_references_name_everything():
    api, cli, studies = ((ROOT / "docs" / f"{name}.md").read_text("utf-8") for name in ("api", "cli", "studies"))
    flags = {flag for command in COMMANDS.values() for option in command.params for flag in option.opts}
    settings = "\n".join(row.split("|")[1] for row in studies.splitlines() if row.startswith("| `"))
    assert set(pp.__all__) - named(api) == set()
    assert {flag for flag in flags if flag.startswith("--")} - named(cli) == set()
    assert set(inspect.signature(pp.Study).parameters) - named(settings) == set()


@pytest.mark.parametrize("page", PAGES, ids=lambda page: page.name)
def test_links_lead_somewhere(page):
    links = re.findall(r"\]\((?!http)([^)#]+)", page.read_text("utf-8"))
    assert [link for link in links if not (page.parent / link).exists()] == []


@pytest.mark.hub
@pytest.mark.parametrize("path", sorted((ROOT / "notebooks").glob("*.ipynb")), ids=lambda path: path.stem)
def test_notebooks(path):
    notebook = nbformat.read(path, 4)
    for cell in notebook.cells:
        cell.source = re.sub(r"^N = \d+", "N = 2", cell.source, flags=re.MULTILINE)
    NotebookClient(notebook, timeout=300, resources={"metadata": {"path": path.parent}}).execute()
    outputs = [output.get("data", {}) for cell in notebook.cells for output in cell.get("outputs", [])]
    assert any("application/vnd.plotly.v1+json" in output for output in outputs)
