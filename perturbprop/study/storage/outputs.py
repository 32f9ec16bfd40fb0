"""Guards for users' files: an output never replaces an input, and an export only replaces an earlier export."""

import json
import os
import shutil
import tempfile
from collections.abc import Iterable, Mapping
from pathlib import Path
from typing import Any

import pandas as pd

from perturbprop.errors import InputError
from perturbprop.results.files import replacing, save_table
from perturbprop.study.fingerprint import file_digest

LEDGER = ".perturbprop-exports.json"  # for each exported file, the digests of what was written there


def check_not_an_input(outputs: Iterable[Path], inputs: Iterable[Any]) -> None:
    """Refuse an output that is one of the inputs under any name: another path, a link, or standard input."""
    read = []
    for source in inputs:
        try:
            read.append(os.fstat(0) if str(source) == "-" else os.stat(os.path.expanduser(source)))
        except OSError, ValueError:  # a name such as `sample`, or a mistake that reading will report
            continue
    for output in outputs:
        if output.exists() and any(os.path.samestat(output.stat(), one) for one in read):
            raise InputError(f"{output} is an input, and would be replaced by the output: choose another --out.")


def check_exportable(folder: Path, names: Iterable[str]) -> None:
    """Refuse to go on if one of the files is there, and is not just as an export left it."""
    ledger = _read_ledger(folder)
    for name in names:
        if os.path.lexists(folder / name) and file_digest(folder / name) not in ledger.get(name, ()):
            raise InputError(
                f"{folder / name} was not exported by perturbprop, or has been edited since: move or delete it first."
            )


def export(folder: Path, frames: Mapping[str, pd.DataFrame], exclusive: bool = False) -> None:
    """Write each frame under its file name, after checking all the names.

    Args:
        folder: Where the files go.
        frames: The tables by file name.
        exclusive: Also remove earlier exports that are not among these, unless they have been edited.
    """
    check_exportable(folder, frames)
    ledger = _read_ledger(folder)
    for name in ledger.keys() - frames.keys() if exclusive else ():
        if name == Path(name).name and file_digest(folder / name) in ledger.pop(name):
            (folder / name).unlink()
    for name, frame in frames.items():
        for left_over in folder.glob(f".{name}.*.tmp"):
            left_over.unlink()
        with tempfile.TemporaryDirectory() as scratch_folder:
            save_table(frame, draft := Path(scratch_folder, name))
            # The ledger comes first, and holds both the old and the new digest, so that a kill leaves no stranger.
            ledger[name] = [digest for path in (folder / name, draft) if (digest := file_digest(path))]
            with replacing(folder / LEDGER) as scratch:
                scratch.write_text(json.dumps(ledger, indent=1))
            with replacing(folder / name) as scratch:
                shutil.copyfile(draft, scratch)


def _read_ledger(folder: Path) -> dict[str, list[str]]:
    try:
        return {name: list(digests) for name, digests in json.loads((folder / LEDGER).read_bytes()).items()}
    except OSError, ValueError, TypeError, AttributeError:
        return {}
