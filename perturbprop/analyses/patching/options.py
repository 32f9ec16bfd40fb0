"""The options of `patch`."""

from collections.abc import Iterable, Mapping
from typing import Annotated, Literal, Self

from pydantic import BeforeValidator, model_validator

from perturbprop.errors import InputError, check_index, is_whole_number
from perturbprop.graph.sites import SITES, Component, Method, Node, Site
from perturbprop.metrics.record import Metric
from perturbprop.options import ONE_OR_MORE, Flag, Options, PositiveInt
lazy from perturbprop.inputs.pairs.pair import Side

Direction = Literal["clean_to_perturbed", "perturbed_to_clean"]
Ablation = Literal["zero", "mean", "position_mean"]

_PATH_SENDERS = frozenset({"embedding", "head", "attention", "mlp"})


def _pair_as_one(given: object) -> object:
    """`(9, 6)` is one head, as it is inside a list. Several head numbers are written `[9, 6]`."""
    is_pair = isinstance(given, tuple) and len(given) == 2 and all(map(is_whole_number, given))
    return [given] if is_pair else given


# A number stands for that head or neuron in every chosen layer, and a (layer, number) pair for one layer's.
HeadsOrNeurons = Annotated[list[int | tuple[int, int]], *ONE_OR_MORE, BeforeValidator(_pair_as_one)]


def check_steps_apply(method: str) -> None:
    """Refuses a number of steps that the user gave to a method which has none."""
    if method != "integrated":
        raise InputError(
            f"steps= counts the gradients that 'integrated' averages, and this is {method!r}: "
            "drop it, or use method='integrated'."
        )


def _head_or_neuron(text: str) -> str | list[str]:
    """Reads a flag's `5` as that number in every layer, and `9.5` as number 5 of layer 9."""
    if "." in text:
        return text.split(".")
    return text


def _name_or_positions(text: str) -> str | list[str]:
    """Reads a flag's `edited` as a name, and `3,4,-1` as positions."""
    if text[:1].isalpha():
        return text
    return text.split(",")


_HEAD_FLAG = Flag("--head", "HEAD", "Write 5, or 9.5 for one layer's.", parse=_head_or_neuron)
_NEURON_FLAG = Flag("--neuron", "NEURON", "Write 5, or 9.5 for one layer's.", parse=_head_or_neuron)
_POSITIONS_FLAG = Flag(metavar="WHICH", hint="Write positions as 3,4,-1.", parse=_name_or_positions, repeatable=False)
_BY_POSITION_FLAG = Flag(help="Patch one position at a time.", sets=True)
_BY_MARK_FLAG = Flag("--by-role --by-mark", help="Patch each mark in turn, or without marks each role.", sets="marks")


class IntegrationOptions(Options):
    """The option of integrated gradients, for nodes and for edges."""

    steps: PositiveInt = 5
    """How many gradients the method `integrated` averages."""


class PatchOptions(IntegrationOptions):
    """What a sweep patches, at which positions, with which values, and how it finds the result."""

    component: Annotated[list[Component], *ONE_OR_MORE] = ["head"]
    """What is patched. `head` is one head's output, `attention` and `mlp` are a block's, and `residual` is the stream
    after it. `pattern` needs pairs that are aligned by index."""

    layers: Annotated[Annotated[list[int], *ONE_OR_MORE] | None, Flag("--layer")] = None
    """The layers to patch, by default all."""

    heads: Annotated[HeadsOrNeurons | None, _HEAD_FLAG] = None
    """The heads to patch: numbers, which are taken in every chosen layer, or `(layer, head)` pairs. For `k` and `v`
    under grouped-query attention, they count key/value heads."""

    neurons: Annotated[HeadsOrNeurons | None, _NEURON_FLAG] = None
    """The neurons to patch, given like heads."""

    together: bool = False
    """Patch the whole selection as one set."""

    receivers: Annotated[Annotated[list[str], *ONE_OR_MORE] | None, Flag("--receiver")] = None
    """Path patching: only these receivers see the patch. They are named as in `a9.h6<q>`, `m8` and `logits`."""

    positions: Annotated[str | Annotated[list[int], *ONE_OR_MORE], _POSITIONS_FLAG] = "all"
    """Where to patch: `all`, the `edited` or the `untouched` tokens, a role (`edited_word`, `next`, `later` or `last`),
    a mark's name, or clean positions, which count from the end if they are negative."""

    by_position: Annotated[bool | Literal["marks"], _BY_POSITION_FLAG, _BY_MARK_FLAG] = False
    """Patch one position at a time, or with `marks` one mark at a time. Pairs without marks have their roles."""

    direction: Direction = "clean_to_perturbed"
    """`clean_to_perturbed` (denoising) asks what restores the perturbed run, and `perturbed_to_clean` (noising) what
    breaks the clean one."""

    ablation: Ablation | None = None
    """Patch in zero, the mean, or the mean at each position, in place of the other run's values."""

    method: Annotated[Method, Flag(in_run="first")] = "exact"
    """`exact` runs every patch. `attribution` estimates all of them from one gradient, and `integrated` from several.
    `screened` estimates them, and then runs the largest."""

    top: PositiveInt = 20
    """How many cells of each metric the method `screened` runs exactly."""

    @model_validator(mode="after")
    def _check_they_fit_together(self) -> Self:
        divisions = {site.divided_into for site in self.sites}
        if self.heads is not None and not divisions & {"head", "kv_head"}:
            raise InputError("heads= selects among heads: use it with component='head'.")
        if self.neurons is not None and "neuron" not in divisions:
            raise InputError("neurons= selects among neurons: use it with component='neuron'.")
        if self.ablation and any(site.spans_keys for site in self.sites):
            raise InputError("An ablated attention pattern is no distribution: ablate component='head' instead.")
        if self.ablation and self.method == "integrated":
            raise InputError("'integrated' goes from one input to the other, and an ablation has none: use 'exact'.")
        if self.together and self.method == "screened":
            raise InputError("together=True makes one patch, which leaves nothing to screen: use method='exact'.")
        if self.receivers and (others := set(self.component) - _PATH_SENDERS):
            raise InputError(f"A path starts at an embedding, head, attention or mlp, and not at {min(others)}.")
        if self.receivers and self.ablation:
            raise InputError("A path carries the other run's values, and an ablation has none: drop one of the two.")
        return self

    @model_validator(mode="after")
    def _check_none_is_ignored(self) -> Self:
        if "top" in self.model_fields_set and self.method != "screened":
            raise InputError("top= counts the cells that screening verifies: drop it, or use method='screened'.")
        if "steps" in self.model_fields_set:
            check_steps_apply(self.estimator)
        if self.layers is None:
            return self
        for key in ("heads", "neurons"):
            for chosen in getattr(self, key) or ():
                if isinstance(chosen, tuple) and chosen[0] not in self.layers:
                    raise InputError(f"{key}= lists {chosen}, but layers= lacks {chosen[0]}: add it, or drop layers=.")
        if 0 not in self.layers and all(site.first_layer_only for site in self.sites):
            raise InputError("The embedding comes before layer 0 and nowhere else: drop layers=, or patch 'residual'.")
        return self

    @property
    def sites(self) -> list[Site]:
        return [SITES[component] for component in self.component]

    @property
    def needs_means(self) -> bool:
        return self.ablation in ("mean", "position_mean")

    @property
    def is_denoising(self) -> bool:
        return self.direction == "clean_to_perturbed"

    @property
    def patched_side(self) -> Side:
        """The side that is run with patches."""
        return Side.PERTURBED if self.is_denoising else Side.CLEAN

    @property
    def estimator(self) -> Method:
        """The method by which cells are first judged, which under screening depends on the sites."""
        if self.method != "screened":
            return self.method
        needs_several_gradients = any(site.screening == "integrated" for site in self.sites)
        return "integrated" if needs_several_gradients and not self.ablation else "attribution"

    @property
    def integration_steps(self) -> int | None:
        """How many gradients are averaged, or None if the estimate takes the run's own gradient."""
        return self.steps if self.estimator == "integrated" else None

    def check_metrics(self, metrics: Iterable[Metric], generate: int) -> None:
        """Refuses a metric that this sweep cannot compute, given how many tokens the model may write."""
        for metric in metrics:
            if metric.of_continuations and generate == 0:
                raise InputError(
                    f"The metric {metric.name!r} reads what the model writes, and with generate=0 it writes nothing: "
                    "raise generate."
                )
            if self.method == "exact":
                continue
            if not metric.has_gradient:
                raise InputError(
                    f"The metric {metric.name!r} has no gradient: use the method 'exact', or the metric 'clean_nll'."
                )
            if metric.is_flat_at_clean_run and self.estimator == "attribution" and not self.is_denoising:
                raise InputError(
                    f"The metric {metric.name!r} is at its minimum on the clean run, so its gradient there is zero: "
                    "use the method 'integrated', or the metric 'clean_nll'."
                )

    def nodes(self, n_layers: int, counts: Mapping[str, int]) -> list[Node]:
        """Returns the chosen nodes. `counts` says how many heads, key/value heads and neurons a layer has."""
        layers = sorted(self.layers or range(n_layers))
        for layer in layers:
            check_index("layer", layer, n_layers)
        nodes = []
        for site in self.sites:
            if site.first_layer_only:
                nodes.append(Node(site.name, 0))
            elif site.divided_into is None:
                nodes += [Node(site.name, layer) for layer in layers]
            else:
                places = self._layers_and_numbers(site.divided_into, layers, n_layers, counts[site.divided_into])
                nodes += [Node(site.name, layer, number) for layer, number in places]
        return nodes

    def _layers_and_numbers(self, kind: str, layers: list[int], n_layers: int, count: int) -> list[tuple[int, int]]:
        """Returns the chosen heads or neurons, of which a layer has `count`, in order."""
        chosen = self.neurons if kind == "neuron" else self.heads
        places: set[tuple[int, int]] = set()
        for entry in chosen or range(count):
            if isinstance(entry, tuple):
                layer, number = entry
                check_index("layer", layer, n_layers)
                places.add(entry)
            else:
                number = entry
                places.update((layer, number) for layer in layers)
            check_index("key/value head" if kind == "kv_head" else kind, number, count)
        return sorted(places)
