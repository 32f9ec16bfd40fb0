"""MkDocs hooks: the README as the site's first page, and a reference generated from the docstrings."""

import re
from pathlib import Path

from mkdocs.structure.files import File

import perturbprop as pp

MEMBERS = {
    "Pairs": ["from_texts", "from_tokens", "select", "mark", "with_answers", "retokenize", "to_frame"],
    "Study": ["from_toml", "run", "dry_run"],
    "Task": ["column", "to_frame"],
}


def on_files(files, config):
    readme = (Path(__file__).parents[1] / "README.md").read_text("utf-8")
    readme = re.sub(r"\]\((?!http|#)", "](../", readme).replace("](../docs/", "](")
    calls = [
        f"::: {getattr(pp, name).__module__}.{name}\n    options: {{members: {MEMBERS.get(name, [])}}}"
        for name in sorted(pp.__all__, key=str.lower)
    ]
    files.append(File.generated(config, "index.md", content=readme))
    files.append(File.generated(config, "reference.md", content="\n\n".join(["# Calls", *calls])))
    return files


def on_page_markdown(markdown, **_):
    """The site has no copy of the checkout's other folders, so a link into them becomes its path."""
    return re.sub(r"\[([^\]]+)\]\(\.\./([^)]+)\)", r"`\2`", markdown)
