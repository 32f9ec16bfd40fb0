"""Declares the analysis `patching`, which runs `patch` in a study, and the command of that name."""

from collections.abc import Callable, Hashable, Iterable, Iterator

from perturbprop.analyses.answers.options import EvaluateOptions
from perturbprop.analyses.patching.in_study import SweepAnalysis
from perturbprop.analyses.patching.options import PatchOptions
from perturbprop.analyses.patching.settings import PatchingSettings
from perturbprop.framework.analysis import GlossaryEntry, ModelShape
from perturbprop.framework.commands import StudyCommand
from perturbprop.framework.design import StudyDesign
from perturbprop.framework.shards import Frames, Request, Shard, WorkItem
lazy from perturbprop.analyses.patching import findings, report
lazy from perturbprop.analyses.patching.patch import patch
lazy from perturbprop.analyses.patching.result import Patching
lazy from perturbprop.analyses.patching.sweep import Sweep, check_row_count
lazy from perturbprop.engine.architecture import node_counts
lazy from perturbprop.engine.model import Model
lazy from perturbprop.framework.claims import Finding
lazy from perturbprop.framework.pairs import make_study_pairs
lazy from perturbprop.framework.report_items import Item
lazy from perturbprop.framework.study_tables import StudyTables
lazy from perturbprop.inputs.pairs.pairs import Pairs
lazy from perturbprop.metrics.given import MetricLike

DEFAULT_PASSAGES = 8  # a sweep costs thirty times the other analyses, so it gets few unless it is asked for by name
MEAN_PASSAGES = 64  # mean ablation averages over this many of the first passages


def _stored_sweeps(study: StudyTables) -> Patching:
    options = study.recorded_options("patching")
    about = {key: options.get(key) for key in ("ablation", "receivers", "direction")}
    return Patching(study.table(Patching, "patching").frame, {**study.info, **about})


class PatchingAnalysis(SweepAnalysis):
    name = "patching"
    version = 2
    tables = ("patching",)
    default_for = ("texts", "task")
    options = (PatchingSettings, EvaluateOptions)
    rests_on = ("patching", "precision")

    order = 30
    section = "Patching"
    results = frozendict(patching=_stored_sweeps)
    command = StudyCommand(
        name="patch",
        help="Run a patching sweep, by default on token noise, or for a task on typos.",
        show=lambda results, study: report.for_terminal(results, study.options(PatchingSettings).broken),
    )
    glossary = (
        GlossaryEntry(
            "Patching", r"(?i)\bpatch", "Giving one part of the model, a cell, the value that it has in the other run."
        ),
        GlossaryEntry("Ablation", "(?i)ablat", "Replacing one part's output by zero or by its mean."),
        GlossaryEntry(
            "Recovery",
            r"(?<![Ww]ord )[Rr]ecovery|\bgap\b",
            "The share of the gap between the clean and the perturbed run that a patch accounts for. "
            "Below 0, the patch acts against that difference.",
        ),
        GlossaryEntry(
            "Effect", r"\bEffect\b", "How far a patch moves the metric towards the other run, in the metric's units."
        ),
    )

    def sweep(self, study: StudyDesign) -> PatchingSettings:
        return study.options(PatchingSettings)

    def check_settings(self, study: StudyDesign) -> None:
        super().check_settings(study)
        self.sweep(study).check_metrics(self.built_in_metrics(study), study.options(EvaluateOptions).generate)

    def check_model(self, study: StudyDesign, read_shape: Callable[[], ModelShape | None]) -> None:
        """Refuses a layer or head that the model lacks. Neurons and key/value heads are checked once it is loaded."""
        sweep = self.sweep(study)
        if (sweep.layers or sweep.heads) and (shape := read_shape()):
            counts = {"head": shape.n_heads, "kv_head": shape.n_heads, "neuron": 1}
            sweep.model_copy(update={"neurons": None}).nodes(shape.n_layers, counts)

    def requests(self, study: StudyDesign) -> Iterator[Request]:
        sweep = self.sweep(study)
        is_asked_for = study.settings.analyses is not None
        passages = sweep.passages or (None if is_asked_for else DEFAULT_PASSAGES)
        # Screening picks its cells from all passages at once, so such a sweep cannot be cut into shards.
        return self.sweep_requests(study, passages, None if sweep.method == "screened" else self.shard_size)

    def cost(self, study: StudyDesign, shard: Shard) -> float:
        sweep = self.sweep(study)
        passes = {"exact": 60, "screened": 18, "integrated": 2 * sweep.steps + 2, "attribution": 4}[sweep.method]
        return shard.size * passes / len(sweep.metrics_in(study.settings))

    def batch_key(self, study: StudyDesign, shard: Shard) -> Hashable:
        """A condition's metrics share their passes. Screening by several at once would pick other cells, though."""
        if self.sweep(study).method == "screened":
            return shard.series
        return self.name, shard.series.condition

    def trial(self, study: StudyDesign, shard: Shard) -> Shard:
        # Own pairs are mostly short prompts, of which one is too quick to time, and one question may not be broken.
        needs_several = study.settings.own_pairs or self.sweep(study).broken
        return shard.first(self.shard_size if needs_several else 1)

    def leading_samples(self, study: StudyDesign) -> int:
        return MEAN_PASSAGES if self.sweep(study).needs_means else 0

    def compute(self, model: Model, study: StudyDesign, work: WorkItem) -> dict[Shard, Frames]:
        pairs, metrics = self.pairs_and_metrics(model, study, work)
        if not pairs:
            return {shard: {} for shard in work.shards}
        sweep = self.sweep(study)
        _check_whole_table(model, sweep, work, pairs, metrics[0])
        options = sweep.given(PatchOptions)
        if sweep.needs_means:
            condition = work.shards[0].series.condition
            options["mean_over"] = make_study_pairs(model, study, condition, work.leading, first_sample=0)
        generate = study.options(EvaluateOptions).generate
        result = patch(model, pairs, metrics, generate=generate, progress=False, **options)
        rows = result.frame.assign(precision=result.info["precision"])
        return {shard: {"patching": rows[rows["metric"] == shard.series.variant]} for shard in work.shards}

    def findings(self, study: StudyTables) -> Iterable[Finding]:
        return findings.of_sweeps(study.patching, study.recorded_options("patching"))

    def report(self, study: StudyTables) -> Iterable[Item]:
        return report.section(study.patching, study.recorded_options("patching")["broken"])


def _check_whole_table(model: Model, sweep: PatchOptions, work: WorkItem, pairs: Pairs, metric: MetricLike) -> None:
    """A shard is small, but opening the study reads all of them. This one's rows stand for the others'."""
    n_targets = 1 if sweep.together else len(sweep.nodes(model.n_layers, node_counts(model.bridge)))
    rows_of_shard = Sweep(model, pairs, metric, sweep).count_rows(n_targets)
    rows_in_all = rows_of_shard * work.planned_samples // work.shards[0].size
    check_row_count(rows_in_all, "This study's sweeps, judging by one part,")


ANALYSES = [PatchingAnalysis()]
