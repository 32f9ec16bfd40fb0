"""What the report's words mean. Each part of the page defines the terms that it uses."""

import re
from collections.abc import Iterable

from perturbprop.inputs.perturbations.kinds import PERTURBATIONS

_PERTURBATIONS = {name: kind.description for name, kind in PERTURBATIONS.items()} | {
    "custom": "The edits in your own pairs.",
    "hotflip": "Replaces the tokens that raise the model's loss most, as found by its gradient.",
    "hotflip_control": "Puts random tokens in the places that HotFlip chose.",
}
# Each term, with the pattern that finds it in a text.
_TERMS = {
    "Rate": (
        r"(?i)\brates?\b|[a-z] \d+%(?! interval)",
        "The share of letters, words or tokens edited, as in typo 30%.",
    ),
    "Condition": (r"condition", "One perturbation at one rate, or with one number of edits in each text."),
    "Pair": (r"\bpairs?\b", "A clean text and its perturbed form."),
    "95% interval": (r"interval", "The values that the sample leaves plausible, for each number taken on its own."),
    "Clear": (
        r"\bclear(ly|est)?\b",
        "Beyond chance even though it was picked as the largest of many, and is one of many findings.",
    ),
    "Broken": (r"\bbroken\b", "A question whose clean answer is correct and whose perturbed one is not."),
    "Fixed": (r"\bfixed\b", "A question whose clean answer is wrong and whose perturbed one is correct."),
    "KL": (r"\bKL\b", "How far the predicted next-token distribution moved, in nats. 0 is no change."),
    "NLL": (r"\bNLL\b", "Negative log-likelihood: how surprised the model is by the next token, in nats."),
    "Untouched tokens": (r"(?i)untouched", "Those that are the same in both texts, and come after an edit."),
    "Code length": (r"(?i)code length", "The text's total surprise in bits per byte, whatever its tokens."),
    "Divergence": (
        r"(?i)divergence",
        "The edit distance between the two runs' most likely tokens, or for generation, their continuations.",
    ),
    "Logit difference": (r"(?i)logit difference", "The correct answer's logit less the incorrect one's."),
    "Log-probability": (r"log-probability", "Of the whole correct answer, in nats."),
    "Word recovery": (
        r"(?i)word recovery",
        "How near an edited word's hidden state is to the clean word's: 1 is the same, and 0 as far as another word.",
    ),
    "CKA": (r"\bCKA\b", "How alike two runs' hidden states are over a whole text, at one layer. 1 is the same."),
    "Cosine": (r"(?i)cosine", "How alike one token's two hidden states are in direction. 1 is the same."),
    "Floor": (r"\bfloor\b", "The value with an unrelated text in place of the perturbed one."),
    "Dimension": (r"(?i)dimension", "How many directions the hidden states vary in locally, by the TwoNN estimator."),
    "Entropy": (r"(?i)entropy", "How widely a head spreads its attention: 0 on one token, and 1 evenly on all."),
    "Head 0.1": (r"(?i)\bheads?\b", "Attention head 1 of layer 0. Both count from 0."),
    "Previous-token score": (r"(?i)previous.token", "A head's mean attention to the token just before."),
    "Duplicate score": (r"(?i)duplicate", "A head's mean attention to an earlier copy of the same token."),
    "Induction score": (r"(?i)induction", "A head's mean attention to the token that followed an earlier copy."),
    "Copying score": (r"(?i)copying", "The share of tokens whose own logit a head raises by attending to them."),
    "Spearman's correlation": (r"Spearman", "How alike two orders are, from −1 for opposite to 1 for the same."),
    "Significant": (r"(?i)significant", "Beyond chance, allowing 5% of false discoveries among a figure's cells."),
    "Patching": (r"(?i)\bpatch", "Giving one part of the model, a cell, the value that it has in the other run."),
    "Ablation": (r"(?i)ablat", "Replacing one part's output by zero or by its mean."),
    "Recovery": (
        r"(?<![Ww]ord )[Rr]ecovery|\bgap\b",
        "The share of the gap between the clean and the perturbed run that a patch accounts for. "
        "Below 0, the patch acts against that difference.",
    ),
    "Effect": (
        r"\bEffect\b",
        "Recovery times the gap, in the metric's units. The two differ in sign where the perturbed run scores lower.",
    ),
    "Edge": (
        r"\bedges?\b",
        "One part's direct input to a later one. a9.h6 is head 6 of layer 9, m3 is layer 3's MLP, and "
        "<q>, <k> and <v> are a head's query, key and value.",
    ),
    "Faithfulness": (
        r"(?i)faithfulness",
        "How much of the clean behavior is kept when only some edges stay clean: 1 with all, and 0 with none.",
    ),
}


def definitions(text: str, perturbations: Iterable[str]) -> dict[str, str]:
    """The terms that the text uses, among them any of the study's perturbations, with their meanings."""
    kinds = {
        name: _PERTURBATIONS.get(name, "Your own function.")
        for name in perturbations
        if re.search(rf"(?<![\w-]){re.escape(name)}\b", text)
    }
    return kinds | {term: meaning for term, (pattern, meaning) in _TERMS.items() if re.search(pattern, text)}
