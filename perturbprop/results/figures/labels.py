"""The words in figures and reports: titles with units, names of conditions, and users' text that stays text."""

import math
from collections.abc import Mapping, Sequence
from html import escape
from typing import Any

import pandas as pd

from perturbprop.inputs.display import RIGHT_TO_LEFT, visible
from perturbprop.metrics.table import BEHAVIOR, METRICS
from perturbprop.results.conditions import AMOUNT


def _metric_titles() -> dict[str, str]:
    titles = {metric.name: metric.title for metric in METRICS.values()}
    for metric in BEHAVIOR:
        for suffix, words in (("clean", ", clean"), ("perturbed", ", perturbed"), ("delta", " change")):
            titles[f"{metric.name}_{suffix}"] = metric.title.replace(" (", f"{words} (")
    return titles


# What an axis calls each column, with its unit in parentheses.
_TITLES = frozendict(
    _metric_titles(),
    cka="CKA with clean (1 = same)",
    cka_drop="1 − CKA (mean of layers)",
    cosine="Cosine with clean (1 = same)",
    change="1 − cosine",
    id_clean="Clean dimension (TwoNN)",
    id_perturbed="Perturbed dimension (TwoNN)",
    id_delta="Dimension change (TwoNN)",
    dimension_shift="Dimension shift (dimensions)",
    entropy_clean="Clean entropy (0 to 1)",
    entropy_perturbed="Perturbed entropy (0 to 1)",
    entropy_delta="Entropy change (normalized)",
    entropy_shift="Entropy shift (normalized)",
    recovery="Recovery (fraction of gap)",
    score="Score (0 to 1)",
)
# What a sentence calls a column, where that is not just its title.
_WORDS = frozendict(
    {metric.name: metric.words for metric in METRICS.values() if metric.words},
    cka_drop="fall in CKA",
    previous_token="previous-token",
    achieved_rate="achieved rate",
    answer_logprob_delta="change in the answer's log-probability",
)


def plain(text: object) -> str:
    """Returns text that Plotly and MathJax will not read as markup, and that cannot reorder its neighbours."""
    escaped = escape(visible(str(text)), quote=False).replace("$", "&#36;").replace("%{", "&#37;{")
    if RIGHT_TO_LEFT.search(escaped):
        return f"\N{FIRST STRONG ISOLATE}{escaped}\N{POP DIRECTIONAL ISOLATE}"
    return escaped


def shortened(token: str, most: int = 13) -> str:
    """Returns a token's text with at most so many characters."""
    return token if len(token) <= most else f"{token[: most - 1]}…"


def title_of(column: str) -> str:
    """Returns a column's title for an axis, with its unit."""
    return _TITLES.get(column) or plain(column)


def without_unit(title: str) -> str:
    """Returns `NLL` for `NLL (nats per token)`."""
    return title.split(" (")[0]


def words_for(name: str) -> str:
    """Returns a metric, score or response as the words of a sentence: `logit difference` for `logit_diff`."""
    if name in _WORDS:
        return _WORDS[name]
    if name.endswith("_recovery"):
        return f"recovery of the {words_for(name.removesuffix('_recovery'))}"
    if name not in _TITLES:
        return without_unit(name)
    title = without_unit(_TITLES[name])
    opens_with_a_word = title[1:2].islower()  # and not with an abbreviation, such as NLL
    return title[0].lower() + title[1:] if opens_with_a_word else title


def name_of(labels: Mapping[str, Any]) -> str:
    """Returns a condition's short name, such as `typo 30%` or `swap with 1 edit`."""
    known = {key: value for key, value in labels.items() if not pd.isna(value)}
    if "edits" in known:
        known.pop("rate", None)  # it is only the rate that the edits came to
    words = []
    for key, value in known.items():
        if key == "rate":
            words.append(f"{value * 100:g}%")
        elif key == "edits":
            if "perturbation" in known:
                words.append("with")
            words.append("1 edit" if value == 1 else f"{value:.0f} edits")
        elif key == "seed":
            words.append(f"seed {value:.0f}")
        else:
            words.append(str(value))
    return " ".join(words)


def phrase(labels: Mapping[str, Any]) -> str:
    """Returns labels as a subtitle, such as `gpt2, typo 30%, logit difference`."""
    # The perturbation and its amount make one part, which stands where the first of them does.
    condition = {key: labels[key] for key in ("perturbation", *AMOUNT) if key in labels}
    first_key = next(iter(condition), None)
    parts = []
    for key, value in labels.items():
        if key == first_key:
            parts.append(_condition_phrase(condition))
        elif key in ("metric", "response"):
            parts.append(words_for(value))
        elif key not in condition:
            parts.append(name_of({key: value}))
    return ", ".join(part for part in parts if part)


def _condition_phrase(condition: Mapping[str, Any]) -> str:
    if condition.get("perturbation") == "custom":
        return "your own pairs"
    name = name_of(condition)
    is_bare_rate = "perturbation" not in condition and name.endswith("%")
    return f"rate {name}" if is_bare_rate else name


def titled(topic: str, subtitle: str) -> str:
    """Returns a figure's heading: what is drawn, without its unit, and on a second line for what."""
    if not subtitle:
        return without_unit(topic)
    return f"{without_unit(topic)}<br><span style='font-size:12px'>{subtitle}</span>"


def token_axis(tokens: Sequence[str], most: int) -> dict[str, object]:
    """Returns an axis that names at most so many tokens, evenly spaced. Hovering shows the others."""
    shown = list(range(0, len(tokens), math.ceil(len(tokens) / most)))
    texts = [plain(shortened(tokens[position])) for position in shown]
    return {"tickvals": shown, "ticktext": texts, "tickfont": {"size": 10}, "showgrid": False, "zeroline": False}
