"""`Model`: a TransformerLens bridge, and the choice of an engine to run it."""

import hashlib
from collections.abc import Iterable, Iterator
from contextlib import contextmanager
from dataclasses import dataclass, replace
from typing import TYPE_CHECKING, Any, Literal, get_args

import torch
lazy from transformers import PretrainedConfig
lazy from transformers.models.auto import modeling_auto

from perturbprop.engine.architecture import (
    HALF_DTYPES,
    all_modules,
    all_weights,
    dtype_name,
    has_user_hooks,
    hf_config,
    input_device,
    is_quantized,
    stored_dtype,
)
from perturbprop.engine.arithmetic.settings import full_float32
from perturbprop.engine.base import Engine
from perturbprop.engine.borrowing import lock_of
from perturbprop.engine.fused.engine import FusedEngine
from perturbprop.engine.hooks.engine import HooksEngine, Shortcuts
from perturbprop.engine.hooks.positionwise import hooks_are_positionwise
from perturbprop.engine.kernels.onednn import limit_kernel_caches
from perturbprop.engine.kernels.products import product
from perturbprop.engine.memory import GIB, default_budget, process_heap
from perturbprop.engine.probe import Probe
from perturbprop.engine.transfers import upload
from perturbprop.errors import InputError, check_choice
from perturbprop.inputs.pairs.pair import Pair
from perturbprop.inputs.pairs.pairs import Pairs
from perturbprop.inputs.vocabulary import Tokenization, Vocabulary

# A lazy import would not do, since the dataclass below would carry it out at once.
if TYPE_CHECKING:
    from transformer_lens.model_bridge import TransformerBridge

EngineName = Literal["auto", "hooks", "fused"]
Precision = Literal["auto", "float32", "bfloat16", "native"]
ENGINES = get_args(EngineName)
PRECISIONS = get_args(Precision)

# Weights are hashed in pieces of this many entries, so that no float32 copy of a whole one exists.
_HASHED_AT_ONCE = 2**22


@dataclass(frozen=True, eq=False, repr=False)
class Model:
    """A decoder-only language model, as `load_model` returns it.

    Attributes:
        bridge: The `TransformerBridge` that holds the weights and the tokenizer.
        name: What results call the model.
        engine: Which engine runs it, as in `load_model`.
        precision: Which arithmetic it runs in, as in `load_model`.
        memory_gb: The budget for activations, or None for a share of what is free.
        positionwise_hooks: Whether the user's hooks act on each position alone, or None to find that out.
    """

    bridge: "TransformerBridge"
    name: str
    engine: EngineName = "auto"
    precision: Precision = "auto"
    memory_gb: float | None = None
    positionwise_hooks: bool | None = None

    def __post_init__(self) -> None:
        check_choice("engine", self.engine, ENGINES)
        check_choice("precision", self.precision, PRECISIONS)
        if self.memory_gb is not None and not self.memory_gb > 0:
            raise InputError(f"memory_gb must be a positive number of gigabytes, not {self.memory_gb!r}.")
        if not isinstance(self.positionwise_hooks, bool | None):
            raise InputError(f"positionwise_hooks must be True or False, not {self.positionwise_hooks!r}.")
        if (config := hf_config(self.bridge)) is not None:
            check_decoder(config, self.name)

    @property
    def n_layers(self) -> int:
        return self.bridge.cfg.n_layers

    @property
    def n_heads(self) -> int:
        return self.bridge.cfg.n_heads

    @property
    def dtype(self) -> str:
        """The name of the dtype that the weights are stored in, such as `float32`."""
        return dtype_name(stored_dtype(self.bridge))

    @property
    def is_native(self) -> bool:
        """Whether it computes in a lower precision of its own, and not in float32. A quantized model always does."""
        if self.precision == "native" and stored_dtype(self.bridge) in HALF_DTYPES:
            return True
        return is_quantized(self.bridge)

    @property
    def vocabulary(self) -> Vocabulary:
        return Tokenization.of(self).vocabulary

    def __repr__(self) -> str:
        return f"<Model {self.name}: {self.n_layers} layers of {self.n_heads} heads, engine {self.engine}>"

    def with_precision(self, precision: Precision | None) -> Model:
        """Returns this model under another precision, or as it is for None."""
        return self if precision is None else replace(self, precision=precision)

    def check(self, pairs: Any, single: bool = False) -> None:
        """Refuses anything but pairs that this model can read, or with `single` anything but one such pair."""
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
        if single:
            pairs = [pairs]
        if not pairs:
            raise InputError("There are no pairs: give at least one.")
        longest = max(pair.longest for pair in pairs)
        context = Tokenization.of(self).context
        if longest > context:
            raise InputError(f"A pair has {longest} tokens and {self.name} reads {context}: lower max_tokens.")

    def weight_hash(self) -> str:
        """Returns a digest of every weight, which names a checkpoint wherever it came from.

        It is of the weights as the arithmetic sees them, and so the same in float32 and in the checkpoint's own dtype.
        """
        widens = not self.is_native
        digest = hashlib.sha256()
        for weight in all_weights(self.bridge):
            for piece in weight.flatten().split(_HASHED_AT_ONCE):
                piece = piece.cpu()
                if widens and piece.dtype in HALF_DTYPES:
                    piece = piece.float()
                digest.update(piece.contiguous().view(torch.uint8).numpy().data)
        return digest.hexdigest()[:16]

    def weight_sketch(self) -> int:
        """Returns a hash of a random projection of every row of the weights, which shows an edit quickly.

        The projections are in float32 and are not summed, so that neither rounding nor other rows hide a small edit.
        """
        matrices = [torch.atleast_2d(weight).flatten(1) for weight in self.bridge.original_model.parameters()]
        widest = max(matrix.shape[1] for matrix in matrices)
        random_vector = torch.randn(1, widest, generator=torch.Generator().manual_seed(0))
        device = input_device(self.bridge)
        projections = []
        with full_float32(device):
            for weight in all_weights(self.bridge):
                matrix = torch.atleast_2d(weight).flatten(1)
                vector = upload(random_vector[:, : matrix.shape[1]], matrix.device)
                projections.append(product(vector, matrix)[0].to(device))
        return hash(torch.cat(projections).cpu().numpy().tobytes())

    def describe(self, engine: Engine) -> dict[str, Any]:
        """Returns what a result records about how it was computed."""
        return {
            "model": self.name,
            "engine": engine.name,
            "device": str(engine.device),
            "precision": engine.precision,
            "compatibility_mode": bool(self.bridge.compatibility_mode),
        }

    @contextmanager
    def session(self) -> Iterator[Engine]:
        """Yields an engine over the weights and hooks as they are now. The model's modes are restored afterwards.

        Sessions of one model take turns: another thread's waits until this one ends.
        """
        with lock_of(self.bridge):
            heap = process_heap()
            limit_kernel_caches()
            training = [module for module in all_modules(self.bridge) if module.training]
            try:
                try:
                    _set_training(training, False)
                    with torch.inference_mode(False), torch.no_grad(), full_float32(input_device(self.bridge)):
                        yield self._engine()
                finally:
                    _set_training(training, True)
            finally:
                _set_training(training, True)  # again, in case Ctrl-C fell into the first time
                heap.release()

    def _engine(self) -> Engine:
        """Returns the fastest engine that is allowed, and that is known to give the bridge's own logits."""
        context = Tokenization.of(self).context
        budget = self._budget_bytes()
        is_native = self.is_native
        probe = Probe(self.bridge, context, budget, is_native)
        if has_user_hooks(self.bridge):
            self._refuse_if_fused_is_required("it has hooks attached")
            plain = HooksEngine(self.bridge, context, budget, is_native, Shortcuts(), needs_whole_sequences=True)
            are_positionwise = self.positionwise_hooks
            if are_positionwise is None:
                are_positionwise = hooks_are_positionwise(plain)
            if not are_positionwise:
                return plain
        elif is_native:
            self._refuse_if_fused_is_required("it keeps its own half-precision or quantized arithmetic")
        elif self.engine != "hooks":
            obstacle = probe.fused_obstacle
            if obstacle is None:
                return FusedEngine(self.bridge, context, budget)
            self._refuse_if_fused_is_required(obstacle)
        return HooksEngine(self.bridge, context, budget, is_native, probe.shortcuts)

    def _budget_bytes(self) -> int:
        if self.memory_gb is None:
            weight_bytes = sum(weight.nbytes for weight in self.bridge.original_model.parameters())
            return default_budget(input_device(self.bridge), weight_bytes, stored_dtype(self.bridge))
        return int(self.memory_gb * GIB)

    def _refuse_if_fused_is_required(self, obstacle: str) -> None:
        if self.engine == "fused":
            raise InputError(f"The fused engine cannot run {self.name}, as {obstacle}: use engine='auto'.")


type ModelLike = Model | TransformerBridge


def _set_training(modules: Iterable[torch.nn.Module], training: bool) -> None:
    for module in modules:
        module.training = training


def check_decoder(config: PretrainedConfig, name: str) -> None:
    """Refuses what is not a decoder-only language model, or is one that TransformerLens runs wrongly."""
    kind = config.model_type
    is_masked = kind in modeling_auto.MODEL_FOR_MASKED_LM_MAPPING_NAMES and not getattr(config, "is_decoder", False)
    if is_masked or getattr(config, "is_encoder_decoder", False):
        raise InputError(f"{name} is an encoder model ({kind}): use a decoder-only one, such as gpt2.")
    if not getattr(config, "scale_attn_weights", True):
        raise InputError(f"TransformerLens ignores scale_attn_weights=False, so {name} would give wrong results.")


def as_model(model: ModelLike) -> Model:
    """Returns a `Model` as it is, or one around a user's `TransformerBridge`."""
    if isinstance(model, Model):
        return model
    Tokenization.of(model)  # refuses anything else
    return Model(model, model.cfg.model_name)
