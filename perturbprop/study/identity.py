"""A model is known by what it computes, and not by its name: a folder's results must all come from one function."""

import json
from collections.abc import Iterator, Mapping
from typing import Any

import numpy as np
import torch

from perturbprop.engine.architecture import (
    has_user_hooks,
    hf_config,
    input_device,
    stop_tokens,
    user_hooks,
)
from perturbprop.engine.model import Model
from perturbprop.inputs.vocabulary import Tokenization
from perturbprop.study.fingerprint import Fingerprint, digest
from perturbprop.study.sources import dtype_of

# The parts of an identity that must be equal, each with the words for a difference in it.
_EXACT = {
    "dtype": "another dtype",
    "weights": "other weights",
    "config": "another config",
    "tokenizer": "another tokenizer",
    "chat_template": "another chat template",
    "stop_tokens": "other stop tokens",
    "hooks": "other hooks",
    "compatibility_mode": "another compatibility mode",
}
_BOOKKEEPING = {"architectures", "dtype", "transformers_version", "use_cache", "output_attentions", "pad_token_id"}
_PROBE_TOKENS = 32


def identify(model: Model) -> dict[str, Any]:
    """What the manifest records of a model."""
    bridge, config = model.bridge, hf_config(model.bridge)
    with model.session() as engine:
        hooks = _hooks(model)  # first, since a pass may change a hook's state
        return {
            "architecture": getattr(config, "model_type", "transformer_lens"),
            "layers": model.n_layers,
            "heads": model.n_heads,
            "dtype": dtype_of(model),
            "weights": model.weight_hash(),
            "config": {} if config is None else _own_settings(config),
            "tokenizer": _tokenizer(model),
            "chat_template": digest(bridge.tokenizer.chat_template) if bridge.tokenizer.chat_template else None,
            "vocabulary": model.vocabulary.fingerprint,
            "stop_tokens": sorted(stop_tokens(bridge)),
            "hooks": hooks,
            "compatibility_mode": bool(bridge.compatibility_mode),
            "probe": _probe(model),
            "ran": [f"{engine.name} engine, {engine.device}, {engine.precision}"],
        }


def differences(known: Mapping[str, Any], found: Mapping[str, Any]) -> Iterator[str]:
    """In words, how a model differs from the one that gave a folder's results."""
    if known.get("format") == 1:
        # Format 1 recorded only the weights. That is enough, since a run reuses none of its units.
        yield from [_EXACT["weights"]] * (known["weights"].split()[0] != found["weights"])
        return
    for part, words in _EXACT.items():
        old, new = known.get(part, found[part]), found[part]  # an older folder records no chat template
        if old != new and part == "config":
            keys = [key for key in sorted({*old, *new}) if key not in old or key not in new or old[key] != new[key]]
            yield f"{words} ({', '.join(keys)})"
        elif old != new:
            yield f"{words} ({new}, not {old})"
    old, new = known["probe"], found["probe"]
    if old and new:
        allowed = max(old["rounding"], new["rounding"])
        if (
            np.shape(old["values"]) != np.shape(new["values"])
            or np.abs(np.subtract(old["values"], new["values"])).max() > allowed
        ):
            yield "other outputs on a fixed input"


def _own_settings(config: Any) -> dict[str, Any]:
    """The config's keys that are not at their default, so that a key which a later transformers adds does not count."""
    try:
        defaults = type(config)().to_dict()
    except TypeError, ValueError:  # a config that cannot be made without arguments
        defaults = {}

    def changed(own: dict[str, Any], usual: Any) -> dict[str, Any]:
        usual = usual if isinstance(usual, dict) else {}
        return {
            key: changed(value, usual.get(key)) if isinstance(value, dict) else value
            for key, value in own.items()
            if not str(key).startswith("_") and key not in _BOOKKEEPING and (key not in usual or value != usual[key])
        }

    return json.loads(json.dumps(changed(config.to_dict(), defaults), default=str))


def _tokenizer(model: Model) -> str:
    """How text becomes tokens and back. Padding and truncation are left out, as any call of a tokenizer sets them."""
    rules = json.loads(model.bridge.tokenizer.backend_tokenizer.to_str())
    parts = [rules[part] for part in ("added_tokens", "normalizer", "pre_tokenizer", "model", "decoder")]
    tokenization = Tokenization.of(model)
    return digest([parts, tokenization.prefix, tokenization.context, sorted(model.vocabulary.special)])


def _hooks(model: Model) -> str | None:
    """A digest of the user's hooks, or None if there are none."""
    attached = [(hook.module, hook.when, hook.function) for hook in user_hooks(model.bridge)]
    return Fingerprint(attached, f"hook on {model.name}").digest if attached else None


def _probe(model: Model) -> dict[str, Any] | None:
    """Log-probabilities of fixed tokens. They show changes that no digest does, such as a replaced `forward`."""
    ordinary = model.vocabulary.ordinary
    ordinary = ordinary[ordinary < model.bridge.cfg.d_vocab]
    places = np.linspace(0, len(ordinary) - 1, min(_PROBE_TOKENS, Tokenization.of(model).context)).astype(int)
    tokens = torch.from_numpy(ordinary[places]).to(input_device(model.bridge))
    try:
        logits = model.bridge(tokens[None])[0].float().cpu()
    except IndexError, RuntimeError:
        if has_user_hooks(model.bridge):
            return None  # the hook was written for the user's prompts, and has its own digest
        raise
    values = logits.log_softmax(-1)[:-1].gather(1, tokens.cpu()[1:, None]).flatten()
    if not values.isfinite().all():
        return None  # the analyses report an overflow, with its remedy
    # Devices round differently, and rounding grows with the logits, which reach 1,000 in Pythia.
    rounding = (2e-4 if dtype_of(model) == "float32" else 5e-2) * float(logits.abs().max())
    return {"values": [round(value, 6) for value in values.tolist()], "rounding": rounding}
