import importlib
import os
import subprocess
import sys
import threading
from pathlib import Path

import pytest

import perturbprop as pp
from perturbprop.study.provenance.fingerprint import Fingerprint
from perturbprop.study.running.cluster.packed_job import PackedJob
from perturbprop.study.running.worker import Job

# Each defines `f`, and holds a 1 where an edit would change what `f` computes.
PROGRAMS = {
    "constant": "def f(x): return x + 1",
    "default": "def f(x, *, k=1): return x + k",
    "closure": "def make(k):\n    return lambda x: x + k\nf = make(1)",
    "global": "K = {'a': [1], 'b': {'x', 'y', 'z'}}\ndef f(x): return [x + K[key][0] for key in 'a']",
    "helper": "def g(x): return x and f(x - 1)\ndef f(x): return g(x)",
    "cached helper": "import functools\n@functools.cache\ndef g(x): return x + 1\ndef f(x): return g(x)",
    "decorated": "import torch\n@torch.no_grad()\ndef f(x): return x + 1",
    "partial": "import functools\nf = functools.partial(round, ndigits=1)",
    "tensor": "import torch\nV = torch.zeros(9999, dtype=torch.half)\nV[5000] = 1\ndef f(x): return x @ V",
    "array": "import numpy\nV = numpy.zeros(9999)\nV[5000] = 1\ndef f(x): return x @ V",
    "frame": "import pandas\nT = pandas.DataFrame({'a': ['x'], 'b': [1]})\ndef f(x): return T.b[x]",
    "probe": "import torch\ntorch.manual_seed(1)\nP = torch.nn.Linear(2, 2)\ndef f(x): return P(x)",
    "option": "import torch\nP = torch.nn.Sequential(torch.nn.LeakyReLU(0.1))\ndef f(x): return P(x)",
    "pattern": "import re\nP = re.compile('a1')\ndef f(x): return P.sub('', x)",
    "state": "import dataclasses as d\n@d.dataclass\nclass C:\n    k: int\n    def __call__(s): return s.k\nf = C(1)",
    "annotated class": "class C:\n    k: int = 1\ndef f(x): return x + C.k",
    "slots": "import dataclasses as d\n@d.dataclass(slots=True)\nclass C:\n    k: int = 1\ndef f(x): return C().k",
    "named tuple": "import typing\nclass C(typing.NamedTuple):\n    k: int = 1\ndef f(x): return C().k",
    "pydantic": "import pydantic\nclass C(pydantic.BaseModel):\n    k: int = 1\ndef f(x): return C().k",
    "enum": "import enum\nclass C(enum.Enum):\n    K = 1\ndef f(x): return C.K.value",
    "generic": "type N = int\nclass C[T]:\n    def m[U](self, x: U) -> N: return 1\ndef f(x): return N and C[N]().m(x)",
    "frozendict": "NONE = sentinel('NONE')\nK = frozendict(a=1, b=NONE)\ndef f(x): return K['a']",
    "lazy module": "lazy import helpers\ndef f(x): return helpers.g(x)\n#helpers: def g(x): return x + 1",
    "lazy name": "lazy from helpers import g\ndef f(x): return g(x)\n#helpers: def g(x): return x + 1",
    "lazy library": "lazy import colorsys\ndef f(x): return colorsys.ONE_THIRD + 1",
    "lazy in a helper": "import helpers\ndef f(x): return helpers.e + 1\n#helpers: lazy from math import e",
    "lazy and absent": "lazy import not_installed\ndef f(x): return x + 1 if x else not_installed.g()",
    "method": "class C:\n    @property\n    def k(self): return 1\n    def m(self): return self.k\nf = C().m",
    "module": "import helpers\ndef f(x): return helpers.g(x)\n#helpers: def g(x): return x + 1",
    "late import": "def f(x):\n    from helpers import g\n    return g(x)\n#helpers: def g(x): return x + 1",
    "file": "def f(x): return open('words.txt').read()\n#words: teh 1",
}


@pytest.fixture
def load(tmp_path, monkeypatch):
    """Imports a program afresh, and returns its `f`."""
    monkeypatch.chdir(tmp_path)
    monkeypatch.syspath_prepend(tmp_path)
    monkeypatch.setattr(sys, "dont_write_bytecode", True)

    def forget():
        for name in ("program", "helpers"):
            sys.modules.pop(name, None)

    def load(source):
        Path("program.py").write_text(source)
        Path("helpers.py").write_text(source.partition("#helpers: ")[2])
        Path("words.txt").write_text(source.partition("#words: ")[2])
        forget()
        importlib.invalidate_caches()
        return importlib.import_module("program").f

    yield load
    forget()


@pytest.mark.parametrize("source", PROGRAMS.values(), ids=PROGRAMS)
def test_an_edit_shows_and_a_comment_does_not(load, source):
    first, moved, edited = (
        Fingerprint(load(text), "f").digest for text in (source, f"# a note\n\n{source}", source.replace("1", "3"))
    )
    assert first == moved != edited


NEWER_PYTHON = ["annotated class", "slots", "named tuple", "generic", "lazy module", "lazy name", "lazy library"]


@pytest.mark.parametrize("name", NEWER_PYTHON)
def test_running_a_function_does_not_change_it(load, name):
    function = load(PROGRAMS[name])
    before = Fingerprint(function, "f").digest
    function = load(PROGRAMS[name])
    function(2)
    assert Fingerprint(function, "f").digest == before


@pytest.mark.parametrize(
    "name", ["helper", "cached helper", "decorated", "module", "late import", "file", *NEWER_PYTHON]
)
def test_a_function_reaches_a_worker_that_lacks_its_modules(load, name):
    function = load(PROGRAMS[name])
    packed = PackedJob.of(Job(None, pp.Study(perturbations=function).design))
    expected = function(2)
    for module in ("program", "helpers"):
        sys.modules.pop(module, None)
        os.remove(f"{module}.py")
    assert packed.unpack().study.settings.perturbations[0](2) == expected
    if name == "file":
        Path("words.txt").write_text("other words")
        with pytest.raises(pp.InputError, match="names the file words"):
            packed.unpack()


def test_another_process_finds_the_same(load):
    here = Fingerprint(load(PROGRAMS["global"]), "f").digest
    code = "import program, perturbprop.study.provenance.fingerprint as p; print(p.Fingerprint(program.f, '').digest)"
    assert subprocess.check_output([sys.executable, "-c", code], text=True).strip() == here


def test_a_function_that_uses_a_model_follows_its_weights(model):
    def metric(logits):
        return logits[0, -1, model.bridge.to_single_token(" the")]

    before, weight = Fingerprint(metric, "f").digest, next(model.bridge.original_model.parameters())
    pp.compare(model, pp.perturb(model, "one short text", "typo"), generate=1)
    assert Fingerprint(metric, "f").digest == before
    kept = weight.data
    try:
        weight.data = kept + 1
        assert Fingerprint(metric, "f").digest != before
    finally:
        weight.data = kept


def test_what_cannot_be_read_is_refused():
    lock = threading.Lock()
    with pytest.raises(pp.InputError, match="whether the metric f has changed"):
        Fingerprint(lambda: lock, "metric f")
