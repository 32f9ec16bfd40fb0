"""Declares the analysis `circuit`, which runs `find_circuit` and `faithfulness` in a study, and its command."""

from collections.abc import Iterable, Iterator, Mapping

lazy import pandas as pd

from perturbprop.analyses.answers.options import EvaluateOptions
from perturbprop.analyses.circuits.options import CircuitOptions, FaithfulnessOptions
from perturbprop.analyses.patching.in_study import SweepAnalysis
from perturbprop.analyses.patching.settings import SweepSettings
from perturbprop.framework.analysis import GlossaryEntry
from perturbprop.framework.choices import check_choices
from perturbprop.framework.commands import StudyCommand
from perturbprop.framework.design import StudyDesign
from perturbprop.framework.shards import Frames, Request, Shard, WorkItem
from perturbprop.metrics.table import PATCHING_METRICS
lazy from perturbprop.analyses.circuits import report
lazy from perturbprop.analyses.circuits.faithfulness import faithfulness
lazy from perturbprop.analyses.circuits.find_circuit import find_circuit
lazy from perturbprop.analyses.circuits.result import Circuit, Faithfulness
lazy from perturbprop.engine.model import Model
lazy from perturbprop.framework.claims import Finding
lazy from perturbprop.framework.report_items import Item
lazy from perturbprop.framework.study_tables import StudyTables

FEWEST_TO_SPLIT = 4  # each half needs two pairs for an interval


class CircuitSettings(SweepSettings, FaithfulnessOptions, CircuitOptions):
    """A search's scope in a study, beside the options of `find_circuit` and `faithfulness`."""

    table = "circuit"

    hold_out: bool = True
    """Find the circuit on every other pair, and test its faithfulness on the rest."""


class CircuitAnalysis(SweepAnalysis):
    name = "circuit"
    version = 2
    tables = ("circuit", "faithfulness")
    options = (CircuitSettings, EvaluateOptions)
    rests_on = ("circuit", "precision")

    order = 40
    section = "Circuits"
    results = frozendict(
        circuit=lambda study: study.table(Circuit, "circuit"),
        faithfulness=lambda study: study.table(Faithfulness, "faithfulness"),
    )
    command = StudyCommand(
        name="circuit",
        help="Score every edge, and test how faithful the strongest are. By default on token noise, or for a task on "
        "typos.",
        show=lambda results, study: report.for_terminal(results, study.options(CircuitSettings).broken),
    )
    glossary = (
        GlossaryEntry(
            "Edge",
            r"\bedges?\b",
            "One part's direct input to a later one. a9.h6 is head 6 of layer 9, m3 is layer 3's MLP, and "
            "<q>, <k> and <v> are a head's query, key and value.",
        ),
        GlossaryEntry(
            "Faithfulness",
            "(?i)faithfulness",
            "How much of the clean behavior is kept when only some edges stay clean: 1 with all, and 0 with none.",
        ),
    )

    def sweep(self, study: StudyDesign) -> CircuitSettings:
        return study.options(CircuitSettings)

    def check_settings(self, study: StudyDesign) -> None:
        super().check_settings(study)
        usable = [name for name, metric in PATCHING_METRICS.items() if not metric.of_continuations]
        check_choices("circuit metric", self.sweep(study).metrics_in(study.settings), usable)

    def requests(self, study: StudyDesign) -> Iterator[Request]:
        # An edge's score is a sum over all the passages, so each series is one shard.
        return self.sweep_requests(study, self.sweep(study).passages, shard_size=None)

    def cost(self, study: StudyDesign, shard: Shard) -> float:
        search = self.sweep(study)
        for_scores = {"exact": 15_000, "integrated": 2 * search.steps + 2, "attribution": 4}[search.method]
        for_faithfulness = 30
        passes = for_scores + search.verify / 3 + for_faithfulness
        return shard.size * passes / (2 if search.hold_out else 1)

    def trial(self, study: StudyDesign, shard: Shard) -> Shard:
        return shard.first(FEWEST_TO_SPLIT)

    def compute(self, model: Model, study: StudyDesign, work: WorkItem) -> dict[Shard, Frames]:
        (shard,) = work.shards
        pairs, (metric,) = self.pairs_and_metrics(model, study, work)
        if not pairs:
            return {shard: {}}
        search = self.sweep(study)
        held_out = search.hold_out and len(pairs) >= FEWEST_TO_SPLIT
        to_find_on = pairs[0::2] if held_out else pairs
        to_test_on = pairs[1::2] if held_out else pairs
        circuit = find_circuit(model, to_find_on, metric, progress=False, **search.given(CircuitOptions))
        curve = faithfulness(model, to_test_on, metric, circuit, progress=False, **search.given(FaithfulnessOptions))
        return {shard: {"circuit": circuit.frame, "faithfulness": curve.frame.assign(held_out=held_out)}}

    def conclusions(self, study: StudyTables) -> Mapping[str, pd.DataFrame]:
        return {"faithfulness_by_size": study.faithfulness.summary()}

    def findings(self, study: StudyTables) -> Iterable[Finding]:
        return report.findings(study.circuit, study.faithfulness, study.recorded_options("circuit")["broken"])

    def report(self, study: StudyTables) -> Iterable[Item]:
        return report.section(study, study.recorded_options("circuit")["broken"])


ANALYSES = [CircuitAnalysis()]
