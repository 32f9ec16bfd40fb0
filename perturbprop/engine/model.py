"""A TransformerLens bridge, and the choice of engine to run it."""

import hashlib
from collections.abc import Iterable, Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from typing import TYPE_CHECKING, Any, Literal, get_args

import torch
lazy from transformers.models.auto import modeling_auto as auto

from perturbprop.engine.architecture import all_modules, all_weights, has_user_hooks, hf_config, input_device
from perturbprop.engine.base import Engine
from perturbprop.engine.borrowing import lock_of
from perturbprop.engine.fused.engine import FusedEngine
from perturbprop.engine.hooks.engine import HooksEngine, Shortcuts
from perturbprop.engine.kernels import limit_kernel_caches
from perturbprop.engine.memory import default_budget, process_heap
from perturbprop.engine.probe import Probe
from perturbprop.errors import InputError, check_choice
from perturbprop.inputs.pairs.pair import Pair
from perturbprop.inputs.pairs.pairs import Pairs
from perturbprop.inputs.vocabulary import Tokenization, Vocabulary

if TYPE_CHECKING:  # and no lazy import, which the dataclass below would carry out at once
    from transformer_lens.model_bridge import TransformerBridge

EngineName = Literal["auto", "hooks", "fused"]
Precision = Literal["auto", "float32", "bfloat16"]
ENGINES, PRECISIONS = get_args(EngineName), get_args(Precision)


@dataclass(frozen=True, eq=False, repr=False)
class Model:
    """A decoder-only language model. `bridge` is its `TransformerBridge`; make one with `load_model`."""

    bridge: "TransformerBridge"
    name: str
    engine: EngineName = "auto"
    precision: Precision = "auto"
    memory_gb: float | None = None

    def __post_init__(self) -> None:
        check_choice("engine", self.engine, ENGINES)
        check_choice("precision", self.precision, PRECISIONS)
        if self.memory_gb is not None and not self.memory_gb > 0:
            raise InputError(f"memory_gb must be a positive number of gigabytes, not {self.memory_gb!r}.")
        if (config := hf_config(self.bridge)) is not None:
            check_decoder(config, self.name)

    @property
    def n_layers(self) -> int:
        return self.bridge.cfg.n_layers

    @property
    def n_heads(self) -> int:
        return self.bridge.cfg.n_heads

    @property
    def vocabulary(self) -> Vocabulary:
        return Tokenization.of(self).vocabulary

    def __repr__(self) -> str:
        return f"<Model {self.name}: {self.n_layers} layers of {self.n_heads} heads, engine {self.engine}>"

    def check(self, pairs: Any, single: bool = False) -> None:
        """Refuse anything but pairs, or with `single` one pair, that this model can read."""
        if single and not isinstance(pairs, Pair):
            raise InputError(f"Expected one pair, not {type(pairs).__name__}: pass pairs[0], for example.")
        if not single and not isinstance(pairs, Pairs):
            raise InputError(
                f"Expected Pairs, not {type(pairs).__name__}: pass the result of pp.perturb or "
                "pp.Pairs.from_texts, or a slice of it such as pairs[:1]."
            )
        if pairs.vocabulary.fingerprint != self.vocabulary.fingerprint:
            raise InputError(
                f"These pairs were made with another tokenizer than {self.name}'s: use pairs.retokenize(model)."
            )
        items = [pairs] if single else pairs
        if not items:
            raise InputError("There are no pairs: give at least one.")
        longest = max(max(len(pair.clean_tokens), len(pair.perturbed_tokens)) for pair in items)
        if longest > (context := Tokenization.of(self).context):
            raise InputError(f"A pair has {longest} tokens and {self.name} reads {context}: lower max_tokens.")

    def weight_hash(self) -> str:
        """A digest of every weight, which names a checkpoint wherever it came from."""
        digest = hashlib.sha256()
        for weight in all_weights(self.bridge):
            digest.update(weight.cpu().contiguous().flatten().view(torch.uint8).numpy().data)
        return digest.hexdigest()[:16]

    def weight_sketch(self) -> tuple[float, ...]:
        """A random projection of each weight: twenty times as fast as the hash, and as sure to show a real edit."""
        sides = [(len(w), w.numel() // len(w)) for w in self.bridge.original_model.parameters() if w.ndim]
        probe, sums = torch.randn(max(map(max, sides)), generator=torch.Generator().manual_seed(0)), []
        for weight in map(torch.atleast_2d, all_weights(self.bridge)):
            weight = weight.flatten(1)
            own = probe.to(weight)
            sums.append(float(own[: weight.shape[0]] @ (weight @ own[: weight.shape[1]])))
        return tuple(sums)

    def describe(self, engine: Engine) -> dict[str, Any]:
        """What a result records about how it was computed."""
        return {
            "model": self.name,
            "engine": engine.name,
            "device": str(engine.device),
            "precision": engine.precision,
            "compatibility_mode": bool(self.bridge.compatibility_mode),
        }

    @contextmanager
    def session(self) -> Iterator[Engine]:
        """An engine over the weights and hooks as they are now. The model's modes are restored afterwards.

        Sessions of one model take turns: another thread's waits until this one ends.
        """
        with lock_of(self.bridge):
            heap = process_heap()
            limit_kernel_caches()
            training = [module for module in all_modules(self.bridge) if module.training]
            try:
                try:
                    _set_training(training, False)
                    with torch.inference_mode(False), torch.no_grad():
                        yield self._engine()
                finally:
                    _set_training(training, True)
            finally:
                _set_training(training, True)  # again, in case Ctrl-C fell into the first time
                heap.release()

    def _engine(self) -> Engine:
        device = input_device(self.bridge)
        budget = default_budget(device) if self.memory_gb is None else int(self.memory_gb * 2**30)
        arguments = self.bridge, Tokenization.of(self).context, budget
        probe = None if has_user_hooks(self.bridge) else Probe(*arguments)
        if self.engine != "hooks":
            obstacle = "it has hooks attached" if probe is None else probe.fused_obstacle
            if obstacle is None:
                return FusedEngine(*arguments)
            if self.engine == "fused":
                raise InputError(f"The fused engine cannot run {self.name}, as {obstacle}: use engine='auto'.")
        return HooksEngine(*arguments, Shortcuts() if probe is None else probe.shortcuts, user_hooks=probe is None)


type ModelLike = Model | TransformerBridge


def _set_training(modules: Iterable[torch.nn.Module], training: bool) -> None:
    for module in modules:
        module.training = training


def check_decoder(config: Any, name: str) -> None:
    """Refuse what is not a decoder-only language model, or is one that TransformerLens runs wrongly."""
    kind = config.model_type
    masked = kind in auto.MODEL_FOR_MASKED_LM_MAPPING_NAMES and not getattr(config, "is_decoder", False)
    if masked or getattr(config, "is_encoder_decoder", False):
        raise InputError(f"{name} is an encoder model ({kind}): use a decoder-only one, such as gpt2.")
    if not getattr(config, "scale_attn_weights", True):
        raise InputError(f"TransformerLens ignores scale_attn_weights=False, so {name} would give wrong results.")


def as_model(model: ModelLike) -> Model:
    """A `Model` as it is, or one around a user's `TransformerBridge`."""
    if isinstance(model, Model):
        return model
    Tokenization.of(model)  # refuses anything else
    return Model(model, model.cfg.model_name)
