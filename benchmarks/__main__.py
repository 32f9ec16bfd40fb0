import argparse
import os
from importlib import import_module
from pathlib import Path
from pkgutil import iter_modules

os.environ.setdefault("TQDM_DISABLE", "1")
os.environ.setdefault("HF_HUB_DISABLE_PROGRESS_BARS", "1")

import perturbprop as pp
from benchmarks.harness import BENCHMARKS, MISSED, RANDOM_WEIGHTS, describe_machine
from perturbprop.inputs.files.texts import select_as_paper

for module in iter_modules([Path(__file__).parent]):
    if module.name not in ("__main__", "nnsight_sweep"):
        import_module(f"benchmarks.{module.name}")  # which registers its benchmarks

parser = argparse.ArgumentParser(description="Exits with 1 if a target is missed. Run nothing else beside it.")
parser.add_argument(
    "names", nargs="+", choices=["all", *BENCHMARKS], metavar="NAME", help=", ".join(["all", *BENCHMARKS])
)
parser.add_argument("--texts", default="wikitext2", help="wikitext2, or a file of at least 64 long passages")
parser.add_argument("--random-weights", action="store_true", help="time the models' shapes, without their weights")
arguments = parser.parse_args()
if arguments.random_weights:
    os.environ[RANDOM_WEIGHTS] = "1"

texts = (
    select_as_paper(pp.load_texts(arguments.texts)) if arguments.texts != "wikitext2" else pp.load_texts("wikitext2")
)
print(describe_machine())
for name in BENCHMARKS if "all" in arguments.names else arguments.names:
    print(f"\n{name}: {BENCHMARKS[name].__doc__}", flush=True)
    BENCHMARKS[name](texts)
raise SystemExit(bool(MISSED))
