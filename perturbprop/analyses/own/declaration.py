"""`analysis`: makes a user's function into an analysis that a study can run, resume, distribute and report on."""

import re
from collections.abc import Callable, Iterable, Iterator, Mapping
from typing import Any

lazy import pandas as pd
lazy from plotly.graph_objects import Figure

from perturbprop.errors import InputError
from perturbprop.framework.analysis import Analysis
from perturbprop.framework.choices import choice_name
from perturbprop.framework.design import StudyDesign
from perturbprop.framework.shards import Frames, Shard, WorkItem
lazy from perturbprop.analyses.own.result import OwnResult, checked_rows
lazy from perturbprop.engine.model import Model
lazy from perturbprop.framework.claims import Finding
lazy from perturbprop.framework.pairs import labelled, pairs_for
lazy from perturbprop.framework.report_items import Item, each_model, figure_item, table_item
lazy from perturbprop.framework.samples import with_answers
lazy from perturbprop.framework.study_tables import StudyTables
lazy from perturbprop.inputs.pairs.pairs import Pairs

type Measure = Callable[[Model, Pairs], pd.DataFrame]
type DrawFigure = Callable[[OwnResult], Figure]
type WriteFindings = Callable[[OwnResult], str | Iterable[str]]


def analysis(
    *, title: str | None = None, figure: DrawFigure | None = None, findings: WriteFindings | None = None
) -> Callable[[Measure], OwnAnalysis]:
    """Returns a decorator that gives your own analysis a title, a figure or findings in the report.

    The function takes a model and some `Pairs` of one condition. It returns a data frame that has a `sample` column,
    then any columns that tell one sample's rows apart, such as `layer`, and then the measured numbers. Pass it in a
    study's `analyses`. An undecorated function will do too.

    Args:
        title: The heading of its section. By default the function's name.
        figure: Draws one model's result, in place of the default figure.
        findings: Writes sentences about one model's result. The report prints them as they are, without any test.

    Returns:
        The decorator. What it gives can still be called like the function.

    Example:
        >>> import pandas as pd
        >>> @pp.analysis(title="Token counts")
        ... def added_tokens(model, pairs):
        ...     rows = [(pair.sample, len(pair.perturbed_tokens) - len(pair.clean_tokens)) for pair in pairs]
        ...     return pd.DataFrame(rows, columns=["sample", "added"])
        >>> study = pp.Study(models=model, n=2, max_tokens=32, perturbations="typo", analyses=added_tokens)
        >>> study.run("outputs/own").added_tokens
    """
    return lambda measure: OwnAnalysis(choice_name(measure), measure, title, figure, findings)


class OwnAnalysis(Analysis):
    """A user's function as an analysis. Without the function, it can still report on stored rows."""

    measures_searched_pairs = True

    def __init__(
        self,
        name: str,
        function: Measure | None = None,
        title: str | None = None,
        figure: DrawFigure | None = None,
        findings: WriteFindings | None = None,
    ) -> None:
        # The name becomes that of a file, and of an attribute of the study's results.
        if not re.fullmatch(r"[^\W\d_]\w*", name):
            raise InputError(
                f"An analysis cannot be named {name!r}: start with a letter, and use only letters, digits and _."
            )
        self.name = name
        self.__name__ = name  # as a function has, so that either can stand in a study's `analyses`
        self.tables = (name,)
        self.section = title or name.replace("_", " ").capitalize()
        self.results = {name: lambda study: study.table(OwnResult, name)}
        self.function = function
        self.draw_figure = figure
        self.write_findings = findings

    @classmethod
    def of(cls, function: Callable[..., Any]) -> OwnAnalysis:
        """Returns the analysis of a function, whether or not that has been decorated."""
        return function if isinstance(function, cls) else cls(choice_name(function), function)

    def __call__(self, model: Model, pairs: Pairs, **options: object) -> pd.DataFrame:
        assert self.function is not None
        return self.function(model, pairs, **options)

    def __reduce__(self) -> tuple[object, ...]:
        # A worker only computes. The figure and the findings stay behind, with whatever they refer to.
        return OwnAnalysis, (self.name, self.function)

    def functions(self) -> Mapping[str, Callable[..., object]]:
        return {} if self.function is None else {f"analysis {self.name}": self.function}

    def compute(self, model: Model, study: StudyDesign, work: WorkItem) -> dict[Shard, Frames]:
        (shard,) = work.shards
        pairs = pairs_for(model, study, work, shard)
        if not pairs:
            return {shard: {}}
        if "correct" in work.columns:
            pairs = with_answers(pairs, work.columns)
        rows = checked_rows(self(model, pairs), self.name, model, pairs)
        return {shard: {self.name: labelled(rows, model, pairs)}}

    def conclusions(self, study: StudyTables) -> Mapping[str, pd.DataFrame]:
        return {f"{self.name}_summary": getattr(study, self.name).summary()}

    def findings(self, study: StudyTables) -> Iterator[Finding]:
        if self.write_findings is None:
            return
        for result in each_model(getattr(study, self.name)):
            sentences = self.write_findings(result)
            if isinstance(sentences, str):
                sentences = [sentences]
            for sentence in sentences:
                yield Finding(result.frame["model"].iloc[0], [str(sentence)])

    def report(self, study: StudyTables) -> Iterator[Item]:
        result: OwnResult = getattr(study, self.name)
        if self.draw_figure is not None or result.can_be_drawn:
            for part in each_model(result):
                figure = part.plot() if self.draw_figure is None else self.draw_figure(part)
                yield figure_item(f"{self.section}, in {part.frame['model'].iloc[0]}.", figure)
        if result.value_columns:
            summary = result.summary().rename(columns={"metric": "column"})
            yield table_item("The mean of each column, over the passages.", summary)
        else:
            yield table_item("The rows, which have no column of numbers.", result.frame)
