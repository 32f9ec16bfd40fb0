"""The flags of the scripts that run on the paper's passages."""

import argparse
from pathlib import Path

import perturbprop as pp
from perturbprop.inputs.files.texts import select_as_paper


def passages_and_output(description, n, out):
    parser = argparse.ArgumentParser(description=description)
    parser.add_argument("--texts", default="wikitext2")
    parser.add_argument("--n", type=int, default=n)
    parser.add_argument("--out", type=Path, default=Path(out))
    arguments = parser.parse_args()
    return select_as_paper(pp.load_texts(arguments.texts), arguments.n), arguments.out
