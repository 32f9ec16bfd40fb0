"""Circuits: one unit for each condition, since an edge's score is a sum over all the passages."""

from collections.abc import Iterator

from perturbprop.analyses.patching.faithfulness import faithfulness
from perturbprop.analyses.patching.find_circuit import find_circuit
from perturbprop.engine.model import Model
from perturbprop.study.kinds.patching import check_sweep, pairs_to_patch, sweep_requests
from perturbprop.study.kinds.record import Kind
from perturbprop.study.settings import StudySettings
from perturbprop.study.units import Request, Tables, Task, Unit

FEWEST_TO_SPLIT = 4  # each half needs two pairs for an interval


def _requests(study: StudySettings) -> Iterator[Request]:
    return sweep_requests("circuit", study, study.circuit, study.circuit.passages, step=None)


def _run(model: Model, study: StudySettings, task: Task) -> dict[Unit, Tables]:
    (unit,), search = task.units, study.circuit
    pairs, (metric,) = pairs_to_patch(model, study, task, search)
    if not pairs:
        return {unit: {}}
    held_out = search.hold_out and len(pairs) >= FEWEST_TO_SPLIT
    samples = [pair.sample for pair in pairs]
    finding, testing = (pairs.select(samples[0::2]), pairs.select(samples[1::2])) if held_out else (pairs, pairs)
    steps = search.steps if search.method == "integrated" else None
    circuit = find_circuit(
        model, finding, metric, method=search.method, steps=steps, verify=search.verify, progress=False
    )
    curve = faithfulness(model, testing, metric, circuit, sizes=search.sizes, progress=False)
    return {unit: {"circuit": circuit.frame, "faithfulness": curve.frame.assign(held_out=held_out)}}


CIRCUITS = Kind(
    "circuit",
    version=2,
    tables=("circuit", "faithfulness"),
    analyses=("circuit",),
    requests=_requests,
    run=_run,
    cost=lambda study, unit: unit.size * study.circuit.passes,
    settings=("circuit", "precision"),
    check=lambda study, columns: check_sweep(study, study.circuit, columns),
    trial=lambda study, unit: unit._replace(stop=min(unit.stop, unit.start + FEWEST_TO_SPLIT)),
)
