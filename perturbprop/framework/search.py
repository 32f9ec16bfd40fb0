"""`Search`: an analysis that is a source of pairs, such as HotFlip.

A search makes two conditions from each text: its *attack*, and a *control* with as many edits at random. Their rows say
which is which in the column `arm`. The pairs are costly, so a study stores them, and its other analyses read them back.
"""

from collections.abc import Iterator

from perturbprop.errors import InputError
from perturbprop.framework.analysis import Analysis
from perturbprop.framework.design import StudyDesign
from perturbprop.framework.shards import Request


class Search(Analysis):
    """The declaration of a search. Its `own_conditions` name the attack and then the control.

    Attributes:
        always_measured: The analyses that measure its pairs even if the study has not chosen them.
    """

    always_measured: tuple[str, ...] = ()
    shard_size = 1

    def searches(self, study: StudyDesign) -> list[Request]:
        """Returns the series that search. Each writes the pairs of both arms."""
        raise NotImplementedError

    def check_settings(self, study: StudyDesign) -> None:
        if study.settings.own_pairs:
            raise InputError(f"{self.section} makes its own pairs: give it texts, not pairs.")

    def requests(self, study: StudyDesign) -> Iterator[Request]:
        searches = self.searches(study)
        yield from searches
        measuring = [
            analysis.name
            for analysis in study.analyses.values()
            if analysis.measures_searched_pairs and (analysis in study.chosen or analysis.name in self.always_measured)
        ]
        for perturbation in self.own_conditions:
            for search in searches:
                condition = search.condition._replace(perturbation=perturbation)
                for name in measuring:
                    yield Request(name, condition, passages=search.passages, reads=search)
