"""Identifies a model by what it computes, and not by its name: a folder's results must all come from one function."""

import json
from collections.abc import Iterator, Mapping
from typing import Any

import numpy as np
import torch
lazy from transformers import PretrainedConfig

from perturbprop.engine.architecture import has_user_hooks, hf_config, stop_tokens, user_hooks
from perturbprop.engine.base import Engine
from perturbprop.engine.model import Model
from perturbprop.inputs.vocabulary import Tokenization
from perturbprop.study.provenance.digests import digest
from perturbprop.study.provenance.fingerprint import Fingerprint

type Identity = dict[str, Any]  # a model's record in the manifest

# These parts of two identities must be equal. Each has the words for a difference in it.
_EXACT_PARTS = frozendict(
    dtype="another arithmetic",
    weights="other weights",
    config="another config",
    tokenizer="another tokenizer",
    chat_template="another chat template",
    stop_tokens="other stop tokens",
    hooks="other hooks",
    compatibility_mode="another compatibility mode",
)
# These keys of a config change no number.
_BOOKKEEPING = frozenset(
    {"architectures", "dtype", "transformers_version", "use_cache", "output_attentions", "pad_token_id"}
)
_PROBE_TOKENS = 32


def identify(model: Model) -> Identity:
    """Returns what the manifest records of a model."""
    bridge = model.bridge
    config = hf_config(bridge)
    chat_template = bridge.tokenizer.chat_template
    with model.session() as engine:
        hooks = _hooks_digest(model)  # first, since a pass may change a hook's state
        return {
            "architecture": getattr(config, "model_type", "transformer_lens"),
            "layers": model.n_layers,
            "heads": model.n_heads,
            "dtype": engine.precision,  # of the arithmetic, since how the weights are stored changes no result
            "weights": model.weight_hash(),
            "config": {} if config is None else _changed_settings(config),
            "tokenizer": _tokenizer_digest(model),
            "chat_template": digest(chat_template) if chat_template else None,
            "vocabulary": model.vocabulary.fingerprint,
            "stop_tokens": sorted(stop_tokens(bridge)),
            "hooks": hooks,
            "compatibility_mode": bool(bridge.compatibility_mode),
            "probe": _probe(model, engine),
            "ran": [f"{engine.name} engine, {engine.device}, {engine.precision}"],
        }


def differences(known: Mapping[str, Any], found: Mapping[str, Any]) -> Iterator[str]:
    """Yields in words how a model differs from the one that gave a folder's results, as far as that was recorded."""
    for part, words in _EXACT_PARTS.items():
        if part not in known or known[part] == found[part]:
            continue
        if part == "config":
            yield f"{words} ({', '.join(_differing_keys(known[part], found[part]))})"
        elif part == "dtype":
            precision = "auto" if known[part] == "float32" else "native"
            yield f"{words} ({found[part]}, not the {known[part]} of precision={precision!r})"
        else:
            yield f"{words} ({found[part]}, not {known[part]})"
    if known.get("probe") and found["probe"] and not _probes_agree(known["probe"], found["probe"]):
        yield "other outputs on a fixed input"


def _differing_keys(old: Mapping[str, object], new: Mapping[str, object]) -> list[str]:
    return [key for key in sorted({*old, *new}) if key not in old or key not in new or old[key] != new[key]]


def _probes_agree(old: Mapping[str, Any], new: Mapping[str, Any]) -> bool:
    if len(old["values"]) != len(new["values"]):
        return False
    return np.abs(np.subtract(old["values"], new["values"])).max() <= max(old["rounding"], new["rounding"])


def _changed_settings(config: PretrainedConfig) -> dict[str, Any]:
    """Returns the config's keys that are off their default, so that one which a later transformers adds is ignored."""
    try:
        defaults = type(config)().to_dict()
    except TypeError, ValueError:  # a config that cannot be made without arguments
        defaults = {}
    return json.loads(json.dumps(_without_defaults(config.to_dict(), defaults), default=str))


def _without_defaults(settings: Mapping[str, Any], defaults: object) -> dict[str, Any]:
    defaults = defaults if isinstance(defaults, dict) else {}
    changed = {}
    for key, value in settings.items():
        is_default = key in defaults and value == defaults[key]
        if not is_default and key not in _BOOKKEEPING and not str(key).startswith("_"):
            changed[key] = _without_defaults(value, defaults.get(key)) if isinstance(value, dict) else value
    return changed


def _tokenizer_digest(model: Model) -> str:
    """Covers how text becomes tokens and back. Padding and truncation are left out, as any call may set them."""
    rules = json.loads(model.bridge.tokenizer.backend_tokenizer.to_str())
    parts = [rules[part] for part in ("added_tokens", "normalizer", "pre_tokenizer", "model", "decoder")]
    tokenization = Tokenization.of(model)
    return digest([parts, tokenization.prefix, tokenization.context, sorted(model.vocabulary.special)])


def _hooks_digest(model: Model) -> str | None:
    attached = [(hook.module, hook.when, hook.function) for hook in user_hooks(model.bridge)]
    return Fingerprint(attached, f"hook on {model.name}").digest if attached else None


def _probe(model: Model, engine: Engine) -> dict[str, Any] | None:
    """Returns the log-probabilities of fixed tokens. They show changes that no digest does, such as a new `forward`."""
    ordinary = model.vocabulary.ordinary
    ordinary = ordinary[ordinary < model.bridge.cfg.d_vocab]
    length = min(_PROBE_TOKENS, Tokenization.of(model).context)
    evenly_spaced = np.linspace(0, len(ordinary) - 1, length).astype(int)
    tokens = torch.from_numpy(ordinary[evenly_spaced])
    try:
        logits = engine.plain_logits(tokens).cpu()
    except IndexError, RuntimeError:
        if has_user_hooks(model.bridge):
            return None  # the hook was written for the user's prompts, and has its own digest
        raise
    log_probabilities = logits.log_softmax(-1)[:-1].gather(1, tokens[1:, None]).flatten()
    if not log_probabilities.isfinite().all():
        return None  # the analyses report an overflow, with its remedy
    # Devices round differently, and rounding grows with the logits, which reach 1,000 in Pythia.
    relative_rounding = 5e-2 if engine.is_native else 2e-4
    return {
        "values": [round(value, 6) for value in log_probabilities.tolist()],
        "rounding": relative_rounding * float(logits.abs().max()),
    }
