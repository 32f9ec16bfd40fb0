"""Head scores: one unit for each model, on the clean side of all passages."""

from perturbprop.analyses.heads import head_scores
from perturbprop.engine.model import Model
from perturbprop.study.kinds.pairs import pairs_of
from perturbprop.study.kinds.record import Kind
from perturbprop.study.settings import StudySettings
from perturbprop.study.units import Condition, Request, Tables, Task, Unit

# The scores describe the model and not a perturbation, so they stay the same whichever seeds a study has or gains.
SEED = 0
FIXED_PASSAGES = 200  # the copying and induction scores cost as much as this many passages


def _run(model: Model, study: StudySettings, task: Task) -> dict[Unit, Tables]:
    (unit,) = task.units
    pairs = pairs_of(model, study, task, unit).announced()
    return {unit: {"head_scores": head_scores(model, pairs, seed=SEED, progress=False).frame.assign(seed=SEED)}}


HEADS = Kind(
    "heads",
    version=2,
    tables=("head_scores",),
    analyses=("attention", "heads"),
    requests=lambda study: [Request("heads", Condition(None, None, SEED), step=None)],
    run=_run,
    cost=lambda study, unit: 0.5 * (unit.size + FIXED_PASSAGES),
    trial=lambda study, unit: unit._replace(stop=min(unit.stop, 8)),
)
