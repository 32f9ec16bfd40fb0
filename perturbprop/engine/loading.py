"""`load_model`: loads a model by its name or folder, and explains a failure in one line."""

import copy
import os
from contextlib import AbstractContextManager, nullcontext
from dataclasses import replace
from importlib import import_module
from pathlib import Path
from typing import Any, Literal, get_args
lazy from unittest import mock

import torch
lazy from safetensors import safe_open
lazy from transformer_lens.factories.architecture_adapter_factory import ArchitectureAdapterFactory
lazy from transformer_lens.model_bridge import TransformerBridge
lazy from transformer_lens.model_bridge.sources.tl_legacy import TL_LEGACY_MODEL_NAMES
lazy from transformer_lens.model_bridge.sources.transformers.source import (
    build_bridge_config_from_hf,
    determine_architecture_from_hf_config,
)
lazy from transformer_lens.tools.model_registry.registry_io import resolve_model_alias
lazy from transformer_lens.utilities import get_device
lazy from transformers import AutoConfig, PretrainedConfig

from perturbprop.engine.architecture import dtype_name
from perturbprop.engine.model import (
    ENGINES,
    PRECISIONS,
    EngineName,
    Model,
    ModelLike,
    Precision,
    as_model,
    check_decoder,
)
from perturbprop.engine.sizing import checkpoint_dtype, loading_dtype
from perturbprop.errors import InputError, check_choice

Dtype = Literal["auto", "float32", "bfloat16", "float16"]
DTYPES = get_args(Dtype)
_TOKENIZER_FILES = ("tokenizer.json", "vocab.*", "*.model", "*.tiktoken", "tekken.json")


def load_model(
    source: str | os.PathLike[str] | ModelLike,
    *,
    device: str | torch.device | None = None,
    dtype: Dtype | torch.dtype | None = None,
    revision: str | None = None,
    engine: EngineName | None = None,
    precision: Precision | None = None,
    memory_gb: float | None = None,
    positionwise_hooks: bool | None = None,
    trust_remote_code: bool = False,
) -> Model:
    """Loads a decoder-only language model.

    Args:
        source: A Hub name, a folder or a `TransformerBridge`. Or a `Model`, whose copy keeps the settings that are not
            given.
        device: Such as `cpu` or `cuda:1`. By default TransformerLens chooses.
        dtype: How the weights are stored: `float32`, `bfloat16` or `float16`. `auto`, the default, takes float32 where
            that fits with room to spare, and otherwise the checkpoint's own dtype. Both give the same results.
        revision: A Hub branch, tag or commit.
        engine: `auto`, the default, takes the fast `fused` engine wherever it is known to be right, and otherwise
            `hooks`.
        precision: `auto`, the default, computes in float32 however the weights are stored, and lets sweeps use bfloat16
            for what a patch changes, where that is faster. `float32` turns the latter off, and `bfloat16` forces it.
            `native` computes in the weights' own dtype, and has sweeps measure the noise that this brings.
        memory_gb: The budget for activations, which sets the batch sizes.
        positionwise_hooks: True vouches that your hooks act on each position alone, and alike at all of them, so that
            they may be shown a part of a sequence. False has them shown whole sequences. By default a probe decides.
        trust_remote_code: Whether the model's own code may run.

    Returns:
        The model, with its `bridge`, `name`, `n_layers` and `n_heads`.

    Example:
        >>> pp.load_model("gpt2", precision="float32")
    """
    check_choice("engine", engine or "auto", ENGINES)
    check_choice("precision", precision or "auto", PRECISIONS)
    if isinstance(source, str | os.PathLike):
        name = os.fspath(source)
        if isinstance(source, os.PathLike) and not os.path.isdir(name):
            raise InputError(f"There is no folder {name}: give a Hub name as a string, or a folder that exists.")
        model = Model(_boot(name, device, dtype, revision, trust_remote_code), name)
    elif device is not None or dtype is not None or revision is not None:
        raise InputError("A loaded model is used as it is: set device, dtype and revision when you boot it.")
    else:
        model = as_model(source)
    model = replace(
        model,
        engine=engine or model.engine,
        precision=precision or model.precision,
        memory_gb=model.memory_gb if memory_gb is None else memory_gb,
        positionwise_hooks=model.positionwise_hooks if positionwise_hooks is None else positionwise_hooks,
    )
    if engine == "fused":
        with model.session():
            pass  # refuses now, not at the first analysis
    return model


def read_config(
    name: str, revision: str | None = None, trust_remote_code: bool = False
) -> tuple[str, PretrainedConfig | None]:
    """Returns the full name and Hugging Face config of a decoder-only model, without fetching its weights.

    TransformerLens's native models, such as gelu-2l, have no such config, and get None.
    """
    if os.path.isdir(name) and revision is not None:
        raise InputError(f"{name} is a folder, which has no revision {revision!r}: drop it, or give a Hub name.")
    full_name = _full_name(name)
    if full_name in TL_LEGACY_MODEL_NAMES:
        return full_name, None
    try:
        config = AutoConfig.from_pretrained(full_name, revision=revision, trust_remote_code=trust_remote_code)
    except (OSError, ValueError) as error:
        raise _explained(name, error) from error
    check_decoder(config, name)
    return full_name, config


def _full_name(name: str) -> str:
    if os.path.isdir(name):
        # With a relative path, TransformerLens would take the folder `pythia-70m` for the Hub's model.
        return os.path.abspath(name)
    return resolve_model_alias(name) or name


def _boot(
    name: str,
    device: str | torch.device | None,
    dtype: Dtype | torch.dtype | None,
    revision: str | None,
    trust_remote_code: bool,
) -> TransformerBridge:
    asked = dtype_name(dtype or "auto")
    check_choice("dtype", asked, DTYPES)
    if device is not None:
        try:
            torch.empty(0, device=device)
        except (AssertionError, RuntimeError) as error:
            raise InputError(f"The device {device!r} is not available here: try device='cpu'.") from error
    full_name, config = read_config(name, revision, trust_remote_code)
    # Hugging Face would make up an empty tokenizer, under which every passage has no tokens.
    if os.path.isdir(full_name) and not any(any(Path(full_name).glob(pattern)) for pattern in _TOKENIZER_FILES):
        raise InputError(f"The folder {name} has no tokenizer: add one with tokenizer.save_pretrained({name!r}).")

    try:
        if config is not None:
            _check_torchvision(config, name)
        target = torch.device(get_device() if device is None else device)
        asked_dtype = None if asked == "auto" else getattr(torch, asked)
        stored = loading_dtype(name, config, asked_dtype, target, trust_remote_code)
        # A mapped file can serve as the weights themselves, and is then shared with other processes that load it.
        stays_mapped = target.type == "cpu" and stored == checkpoint_dtype(config)
        # With the target as the default device, each weight goes there as it is read.
        with target, nullcontext() if stays_mapped else _reading_one_weight_at_a_time():
            return TransformerBridge.boot_transformers(
                full_name, device=device, dtype=stored, revision=revision, trust_remote_code=trust_remote_code
            )
    except InputError:
        raise
    except (OSError, ValueError) as error:
        raise _explained(name, error) from error


def _reading_one_weight_at_a_time() -> AbstractContextManager[object]:
    """Returns a context in which Hugging Face reads a checkpoint's files, and does not map them into memory.

    A mapped file stays in memory beside the weights that are made from it, until all are loaded. Hugging Face has no
    option for this, but reads in the same way on Windows.
    """

    def open_for_reading(*args: Any, **kwargs: Any) -> Any:
        return safe_open(*args, **kwargs | {"backend": "pread"})

    return mock.patch("transformers.modeling_utils.safe_open", open_for_reading)


def _check_torchvision(config: PretrainedConfig, name: str) -> None:
    """Refuses a multimodal model without torchvision, since TransformerLens would then run `pip install` itself."""
    architecture = determine_architecture_from_hf_config(config)
    bridge_config = build_bridge_config_from_hf(copy.deepcopy(config), architecture, name, torch.float32)
    if ArchitectureAdapterFactory.select_architecture_adapter(bridge_config).cfg.is_multimodal:
        try:
            import_module("torchvision")
        except (ImportError, RuntimeError) as error:  # the second, if it was built for another torch
            raise InputError(
                f"{name} is a multimodal model, which TransformerLens loads only with the package torchvision: "
                "run pip install torchvision."
            ) from error


def _explained(name: str, error: Exception) -> InputError:
    """Returns a library's error as one line that gives the remedy."""
    text = " ".join(str(error).split())
    if "trust_remote_code" in text:
        return InputError(f"{name} needs to run its own code: read that code, then set trust_remote_code.")
    if "gated" in text.lower() or "restricted" in text.lower():
        return InputError(
            f"{name} is gated: ask for access on its page of the Hugging Face Hub, then log in with `hf auth login`."
        )
    if "connect" in text.lower() or "offline" in text.lower():
        return InputError(
            f"Cannot get {name!r} from the Hugging Face Hub, and it is not cached: "
            "check the name and the network, or pass a local folder."
        )
    return InputError(
        f"Cannot load the model {name!r}: give a Hub name such as 'gpt2', or a folder that save_pretrained "
        f"wrote. ({text[:160]})"
    )
