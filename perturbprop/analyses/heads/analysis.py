"""Declares the analysis `heads`, which runs `head_scores` in a study, and the command of that name."""

from collections.abc import Iterable, Iterator

from perturbprop.framework.analysis import Analysis, GlossaryEntry
from perturbprop.framework.commands import TableCommand
from perturbprop.framework.design import StudyDesign
from perturbprop.framework.settings import StudySettings
from perturbprop.framework.shards import Condition, Frames, Request, Shard, WorkItem
lazy from perturbprop.analyses.heads.result import HeadScores
lazy from perturbprop.analyses.heads.scores import head_scores
lazy from perturbprop.engine.model import Model
lazy from perturbprop.framework.pairs import pairs_for
lazy from perturbprop.framework.report_items import Item, figures_by_model
lazy from perturbprop.framework.study_tables import StudyTables

# The scores describe the model and not a perturbation, so they stay the same whichever seeds a study has or gains.
SEED = 0
_FIXED_COST_IN_PASSAGES = 200  # the copying and induction scores cost as much as this many passages


def _score_texts(model: Model, texts: list[str], settings: StudySettings, progress: bool) -> HeadScores:
    options = settings.model_dump(include={"protocol", "max_tokens"})
    return head_scores(model, texts, seed=settings.seeds[0], progress=progress, **options)


class HeadsAnalysis(Analysis):
    name = "heads"
    version = 2
    tables = ("head_scores",)
    also_chosen_by = ("attention",)
    passes_per_sample = 0.5

    order = 90
    section = "Attention"
    results = frozendict(head_scores=lambda study: study.table(HeadScores, "head_scores"))
    command = TableCommand("heads", "Score every head, and show the top five by each score.", _score_texts)
    glossary = (
        GlossaryEntry(
            "Previous-token score", "(?i)previous.token", "A head's mean attention to the token just before."
        ),
        GlossaryEntry(
            "Duplicate score", "(?i)duplicate", "A head's mean attention to an earlier copy of the same token."
        ),
        GlossaryEntry(
            "Induction score", "(?i)induction", "A head's mean attention to the token that followed an earlier copy."
        ),
        GlossaryEntry(
            "Copying score", "(?i)copying", "The share of tokens whose own logit a head raises by attending to them."
        ),
    )

    def requests(self, study: StudyDesign) -> Iterator[Request]:
        # There is one shard for each model, on the clean side of all passages.
        yield Request(self.name, Condition(None, None, SEED), shard_size=None)

    def cost(self, study: StudyDesign, shard: Shard) -> float:
        return self.passes_per_sample * (shard.size + _FIXED_COST_IN_PASSAGES)

    def trial(self, study: StudyDesign, shard: Shard) -> Shard:
        return shard.first(self.shard_size)

    def compute(self, model: Model, study: StudyDesign, work: WorkItem) -> dict[Shard, Frames]:
        (shard,) = work.shards
        pairs = pairs_for(model, study, work, shard).report_exclusions()
        scores = head_scores(model, pairs, seed=SEED, progress=False)
        return {shard: {"head_scores": scores.frame.assign(seed=SEED)}}

    def report(self, study: StudyTables) -> Iterable[Item]:
        return figures_by_model("What each head does on clean input.", study.head_scores)


ANALYSES = [HeadsAnalysis()]
