"""What a sweep patches, where, and with which values. Python, study files, flags and units' keys all use this."""

from collections.abc import Iterable, Mapping
from numbers import Integral
from typing import Annotated, Any, Literal, Self

from pydantic import BeforeValidator, model_validator

from perturbprop.errors import InputError, check_index
from perturbprop.graph.sites import SITES, Component, Method, Node
from perturbprop.settings import SEVERAL, Count, Settings
lazy from perturbprop.metrics.record import Metric

Direction = Literal["clean_to_perturbed", "perturbed_to_clean"]
Ablation = Literal["zero", "mean", "position_mean"]


def _pair_as_one(given: Any) -> Any:
    """`(9, 6)` is one head, as it is inside a list. Several head numbers are written `[9, 6]`."""
    is_pair = isinstance(given, tuple) and len(given) == 2 and all(isinstance(part, Integral) for part in given)
    return [given] if is_pair else given


# A number stands for that head or neuron in every chosen layer, and a (layer, number) pair for one layer's.
Units = Annotated[list[int | tuple[int, int]], *SEVERAL, BeforeValidator(_pair_as_one)]


def check_steps_apply(method: str) -> None:
    """Refuse a number of steps that the user gave to a method which has none."""
    if method != "integrated":
        raise InputError(
            f"steps= counts the gradients that 'integrated' averages, and this is {method!r}: "
            "drop it, or use method='integrated'."
        )


class Specification(Settings):
    """The arguments of `patch` that decide its numbers: see there. A new one's default must change nothing."""

    # Which nodes.
    component: Annotated[list[Component], *SEVERAL] = ["head"]
    layers: Annotated[list[int], *SEVERAL] | None = None
    heads: Units | None = None
    neurons: Units | None = None
    together: bool = False
    # Through which of their edges, if not all.
    receivers: Annotated[list[str], *SEVERAL] | None = None
    # At which positions.
    positions: str | Annotated[list[int], *SEVERAL] = "all"
    by_position: bool | Literal["marks"] = False
    # With which values.
    direction: Direction = "clean_to_perturbed"
    ablation: Ablation | None = None
    # How the result is found.
    method: Method = "exact"
    top: Count = 20
    steps: Count = 5

    @model_validator(mode="after")
    def _fit_together(self) -> Self:
        sites = [SITES[component] for component in self.component]
        for key, units in (("heads", {"head", "kv_head"}), ("neurons", {"neuron"})):
            if getattr(self, key) is not None and not units & {site.unit for site in sites}:
                raise InputError(f"{key}= selects among {key}: use it with component={key[:-1]!r}.")
        if self.ablation and any(site.spans_keys for site in sites):
            raise InputError("An ablated attention pattern is no distribution: ablate component='head' instead.")
        if self.ablation and self.method == "integrated":
            raise InputError("'integrated' goes from one input to the other, and an ablation has none: use 'exact'.")
        if self.together and self.method == "screened":
            raise InputError("together=True makes one patch, which leaves nothing to screen: use method='exact'.")
        if self.receivers and (others := set(self.component) - {"embedding", "head", "attention", "mlp"}):
            raise InputError(f"A path starts at an embedding, head, attention or mlp, and not at {min(others)}.")
        if self.receivers and self.ablation:
            raise InputError("A path carries the other run's values, and an ablation has none: drop one of the two.")
        return self

    @model_validator(mode="after")
    def _nothing_is_ignored(self) -> Self:
        if "top" in self.model_fields_set and self.method != "screened":
            raise InputError("top= counts the cells that screening verifies: drop it, or use method='screened'.")
        if "steps" in self.model_fields_set:
            check_steps_apply(self.estimator)
        if self.layers is None:
            return self
        for key in ("heads", "neurons"):
            for unit in getattr(self, key) or ():
                if isinstance(unit, tuple) and unit[0] not in self.layers:
                    raise InputError(f"{key}= lists {unit}, but layers= lacks {unit[0]}: add it, or drop layers=.")
        if 0 not in self.layers and all(SITES[component].first_layer_only for component in self.component):
            raise InputError("The embedding comes before layer 0 and nowhere else: drop layers=, or patch 'residual'.")
        return self

    @property
    def needs_means(self) -> bool:
        return self.ablation in ("mean", "position_mean")

    @property
    def into(self) -> int:
        """The side that is run with patches: 1 for perturbed, 0 for clean."""
        return int(self.direction == "clean_to_perturbed")

    def arguments(self) -> dict[str, Any]:
        """The arguments of `patch` that were given."""
        return self.model_dump(include=Specification.model_fields.keys() & self.model_fields_set)

    @property
    def estimator(self) -> Method:
        """How cells are first judged, which under screening depends on the sites."""
        if self.method != "screened":
            return self.method
        wanted = {SITES[component].screening for component in self.component}
        return "integrated" if "integrated" in wanted and not self.ablation else "attribution"

    def check_metrics(self, metrics: Iterable[Metric]) -> None:
        """Every method but `exact` needs each metric's gradient."""
        for metric in metrics if self.method != "exact" else ():
            flat = metric.gradient == "not at the clean run" and self.estimator == "attribution" and not self.into
            if flat or metric.gradient == "nowhere":
                reason = (
                    "is at its minimum on the clean run, so its gradient there is zero" if flat else "has no gradient"
                )
                other = "integrated" if flat else "exact"
                raise InputError(
                    f"The metric {metric.name!r} {reason}: use the method {other!r}, or the metric 'clean_nll'."
                )

    def nodes(self, n_layers: int, counts: Mapping[str, int]) -> list[Node]:
        """The chosen nodes of a model. `counts` has how many of each `Site.unit` a layer has."""
        layers = sorted(self.layers or range(n_layers))
        for layer in layers:
            check_index("layer", layer, n_layers)
        nodes = []
        for site in (SITES[component] for component in self.component):
            if site.unit is None:
                nodes += [Node(site.name, layer) for layer in ([0] if site.first_layer_only else layers)]
                continue
            chosen: set[tuple[int, int]] = set()
            for unit in (self.neurons if site.unit == "neuron" else self.heads) or range(counts[site.unit]):
                own = [unit] if isinstance(unit, tuple) else [(layer, unit) for layer in layers]
                check_index("layer", own[0][0], n_layers)
                check_index(site.unit.replace("kv_", "key/value "), own[0][1], counts[site.unit])
                chosen.update(own)
            nodes += [Node(site.name, *place) for place in sorted(chosen)]
        return nodes
