"""How senders write to a model's residual stream and how receivers read it, from the model's own modules."""

from collections.abc import Callable, Mapping
from functools import cache, cached_property
from typing import Any

import torch
from einops import einsum, rearrange
from jaxtyping import Float
from torch import Tensor

from perturbprop.engine.architecture import affine, is_spread, layers_with, linear_part, unit_counts
from perturbprop.engine.base import Engine
from perturbprop.errors import InputError
from perturbprop.graph.edges import INPUT, Graph
from perturbprop.graph.sites import hook_name, hook_names

Residual = Float[Tensor, "*pos d_model"]
Activations = Mapping[str, Tensor]
# For each kind of receiver, the activation that it makes of the normalized stream.
READ_AT = {"q": "q", "k": "k", "v": "v", "mlp": "mlp_in"}


class Stream:
    """It refuses a model whose stream is not the sum of its heads and MLPs, or is not read through a norm."""

    def __init__(self, engine: Engine, name: str) -> None:
        self.engine, self.blocks, layers = engine, list(engine.bridge.blocks), range(engine.n_layers)
        bridge, counts = engine.bridge, unit_counts(engine.bridge)
        if len(engine.attention_layers) < engine.n_layers:
            raise InputError(f"Edges join heads and MLPs, and some layers of {name} have no attention: patch nodes.")
        if is_spread(bridge):
            raise InputError(f"Edges need all weights of {name} on one device: load it without a device_map.")
        has_mlps = bool(layers_with(bridge, "mlp_out"))
        self.kinds = [kind for kind in READ_AT if has_mlps or kind != "mlp"]
        self.sender_names = [INPUT.hook, *hook_names(["z", "attn_out", *["mlp_out"] * has_mlps], layers)]
        self.receiver_names = hook_names(["resid_pre", "attn_out", *(READ_AT[kind] for kind in self.kinds)], layers)
        self.receiver_names.append(hook_name("resid_post", layers[-1]))
        self.reads, self.writes = cache(self._reads), cache(self._writes)

        tokens = torch.linspace(1, min(engine.d_vocab - 1, 5000), 4).long()
        seen = engine.run([tokens], [*self.sender_names, *self.receiver_names])[0].activations
        # Granite scales what attention adds to the stream, and Gemma 2 and OLMo 2 normalize it.
        self.scaled = False
        self.scaled = not self._alike(self.head_outputs(0, seen).sum(-2), seen[hook_name("attn_out", 0)])
        for parallel in (False, True):
            self.graph = Graph(engine.n_layers, counts["head"], counts["kv_head"], has_mlps, parallel)
            if self._holds(seen):
                for kind in self.kinds:
                    engine.check_writable(hook_name(READ_AT[kind], 0))
                return
        raise InputError(
            f"The heads and MLPs of {name} do not simply add to and read its residual stream: patch nodes."
        )

    def _alike(self, found: Tensor, expected: Tensor) -> bool:
        """Whether two activations are the same apart from a bias, which no patch changes."""
        found, expected = (values.flatten(1).float().diff(dim=0)[1:] for values in (found, expected))
        return bool(
            (found - expected).norm() <= (2e-3 if self.engine.dtype == torch.float32 else 0.1) * expected.norm()
        )

    def _holds(self, seen: Activations) -> bool:
        last = self.graph.n_layers - 1
        checks = [(self.sender_outputs(seen).sum(-2), seen[hook_name("resid_post", last)])]
        for layer in {0, last}:
            for kind in self.kinds:
                normed = self.norm(kind, layer)(self.input_of(kind, layer, seen))
                made = normed if kind == "mlp" else einsum(normed, self.reads(kind, layer), "p m, h d m -> p h d")
                checks.append((made, seen[hook_name(READ_AT[kind], layer)]))
        return all(self._alike(*check) for check in checks)

    def norm(self, kind: str, layer: int) -> Callable[[Residual], Residual]:
        """What a receiver applies to the stream. A parallel block may have one norm for all, and OLMo 2 has none."""
        block = self.blocks[layer]
        found = (getattr(block, name, None) for name in (("ln2", "ln1") if kind == "mlp" else ("ln1",)))
        component = next((one for one in found if one is not None), None)
        return (lambda x: x) if component is None else component.original_component.forward

    def input_of(self, kind: str, layer: int, seen: Activations) -> Residual:
        """The stream as a kind of receiver finds it."""
        before = seen[hook_name("resid_pre", layer)]
        if kind != "mlp" or self.graph.parallel:
            return before
        return before + seen[hook_name("attn_out", layer)][: len(before)]

    def _reads(self, kind: str, layer: int) -> Float[Tensor, "head d_head d_model"]:
        weight = affine(getattr(self.blocks[layer].attn, kind))[0]
        return rearrange(weight, "(h d) m -> h d m", h=len(self.graph.heads(layer, kind))).contiguous()

    def _writes(self, layer: int) -> Float[Tensor, "head d_head d_model"]:
        """With the gain of a norm that follows attention folded in."""
        block = self.blocks[layer]
        weight = rearrange(affine(block.attn.o)[0], "m (h d) -> h d m", h=self.engine.n_heads).contiguous()
        norm: Any = getattr(block, "ln1_post", None)
        return weight if norm is None else linear_part(norm, weight.shape[-1], weight.device)(weight).to(weight.dtype)

    def head_outputs(self, layer: int, seen: Activations) -> Float[Tensor, "*pos head d_model"]:
        """Each head's share of what attention adds. Under a norm it is scaled by its own run's, so that they add up."""
        shares = einsum(seen[hook_name("z", layer)], self.writes(layer), "... h d, h d m -> ... h m")
        if not self.scaled:
            return shares
        added, summed = seen[hook_name("attn_out", layer)].norm(dim=-1), shares.sum(-2).norm(dim=-1)
        return shares * (added / summed).nan_to_num(0)[..., None, None]

    def sender_outputs(self, seen: Activations) -> Float[Tensor, "*pos sender d_model"]:
        outputs = [seen[INPUT.hook][..., None, :]]
        for layer in range(self.graph.n_layers):
            outputs.append(self.head_outputs(layer, seen))
            outputs += [seen[hook_name("mlp_out", layer)][..., None, :]] if self.graph.has_mlps else []
        return torch.cat(outputs, -2)

    @cached_property
    def floats(self) -> int:
        """How many numbers the senders write at one position."""
        return len(self.graph.senders) * self.engine.d_model
