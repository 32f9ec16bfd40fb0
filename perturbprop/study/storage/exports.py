"""Guards users' files: an output never replaces an input, and an export only replaces an earlier export."""

import json
import os
import shutil
import tempfile
from collections.abc import Iterable, Mapping
from contextlib import suppress
from pathlib import Path

import pandas as pd

from perturbprop.errors import InputError
from perturbprop.results.files import atomic_write, save_table
from perturbprop.study.provenance.digests import file_digest

LEDGER = ".perturbprop-exports.json"

# For each exported file, the ledger holds the digests of what was written there.
type Ledger = dict[str, list[str]]


def check_not_an_input(outputs: Iterable[Path], inputs: Iterable[str | os.PathLike[str]]) -> None:
    """Refuses an output that is one of the inputs under any name: another path, a link, or standard input."""
    input_files = []
    for source in inputs:
        # A source may be a name such as `sample`, or a mistake that reading will report.
        with suppress(OSError, ValueError):
            input_files.append(os.fstat(0) if str(source) == "-" else os.stat(os.path.expanduser(source)))
    for output in outputs:
        if output.exists() and any(os.path.samestat(output.stat(), file) for file in input_files):
            raise InputError(f"{output} is an input, and would be replaced by the output: choose another --out.")


def check_exportable(folder: Path, names: Iterable[str]) -> None:
    """Refuses to go on if one of the files is there, and is not just as an export left it."""
    ledger = _read_ledger(folder)
    for name in names:
        if os.path.lexists(folder / name) and file_digest(folder / name) not in ledger.get(name, ()):
            raise InputError(
                f"{folder / name} was not exported by perturbprop, or has been edited since: move or delete it first."
            )


def export(folder: Path, frames: Mapping[str, pd.DataFrame], exclusive: bool = False) -> None:
    """Writes each frame under its file name, after checking all the names.

    Args:
        folder: Where the files go.
        frames: The tables by file name.
        exclusive: Also remove earlier exports that are not among these, unless they have been edited.
    """
    check_exportable(folder, frames)
    ledger = _read_ledger(folder)
    if exclusive:
        for name in ledger.keys() - frames.keys():
            is_inside_folder = name == Path(name).name
            if is_inside_folder and file_digest(folder / name) in ledger.pop(name):
                (folder / name).unlink()
    for name, frame in frames.items():
        _export_one(frame, folder / name, ledger)


def _export_one(frame: pd.DataFrame, target: Path, ledger: Ledger) -> None:
    for left_over in target.parent.glob(f".{target.name}.*.tmp"):
        left_over.unlink()
    with tempfile.TemporaryDirectory() as draft_folder:
        draft = Path(draft_folder, target.name)
        save_table(frame, draft)
        # The ledger is written first, and holds both the old and the new digest, so that an interrupted export leaves
        # no file that the next one would take for the user's.
        ledger[target.name] = [digest for path in (target, draft) if (digest := file_digest(path))]
        with atomic_write(target.parent / LEDGER) as temporary:
            temporary.write_text(json.dumps(ledger, indent=1))
        with atomic_write(target) as temporary:
            shutil.copyfile(draft, temporary)


def _read_ledger(folder: Path) -> Ledger:
    """Without a readable ledger, no file counts as an export, and so none is replaced."""
    try:
        return {name: list(digests) for name, digests in json.loads((folder / LEDGER).read_bytes()).items()}
    except OSError, ValueError, TypeError, AttributeError:
        return {}
