"""Each head's OV circuit from token to logits, kept factored through d_head."""

from typing import Any

import torch
from einops import rearrange
from jaxtyping import Bool, Float, Int
from torch import Tensor

from perturbprop.engine.architecture import affine, is_spread, linear_part
from perturbprop.engine.kernels import product

TOP = 5


def undefined_circuit(bridge: Any) -> str:
    """Why W_E W_V W_O W_U cannot be formed for this model, or "" if it can."""
    if bridge.embed.original_component.weight.shape[1] != bridge.cfg.d_model:
        return "copying needs embeddings as wide as the residual stream"
    if not hasattr(bridge, "ln_final") and bridge.cfg.normalization_type is not None:
        return "copying needs a residual stream that is not normalized after every addition"
    if is_spread(bridge):
        return "copying needs all weights on one device"
    return ""


class OVCircuits:
    """W_E W_V W_O W_U: with raw weights under `paper`, and with the norms folded in under `aligned`."""

    def __init__(self, bridge: Any, protocol: str) -> None:
        self.bridge, self.folded = bridge, protocol == "aligned"
        self.embedding = affine(bridge.embed)[0]
        self.unembedding = affine(bridge.unembed)[0].float()

    def _fold(self, owner: Any, name: str, x: Tensor) -> Tensor:
        component = getattr(owner, name, None)
        return linear_part(component, x.shape[-1], x.device)(x) if self.folded and component is not None else x

    def factors(
        self, layer: int, tokens: Int[Tensor, " token"]
    ) -> tuple[Float[Tensor, "head token d_head"], Float[Tensor, "head d_head d_model"]]:
        """Each head's values for these tokens, and its map from values to the unembedding's input."""
        block = self.bridge.blocks[layer]
        reads, writes = block.attn.W_V.detach().float(), block.attn.W_O.detach().float()
        embedded = self._fold(block, "ln1", self.embedding[tokens].float())
        values = product(embedded, rearrange(reads, "kv m d -> (kv d) m").contiguous())
        values = rearrange(values, "t (kv d) -> kv t d", kv=len(reads)).repeat_interleave(len(writes) // len(reads), 0)
        # Gemma 2 also normalizes the attention's output.
        return values, self._fold(self.bridge, "ln_final", self._fold(block, "ln1_post", writes))

    def logits(self, layer: int, head: int, tokens: Int[Tensor, " token"]) -> Float[Tensor, "token vocab"]:
        values, writes = self.factors(layer, tokens)
        return product(values[head] @ writes[head], self.unembedding)

    def copied(self, layer: int, tokens: Int[Tensor, " token"]) -> Bool[Tensor, "head token"]:
        """Whether each token is in the top 5 of its own row. A tie counts against it, so a dead head scores 0."""
        return torch.stack([self._copied(*head, tokens) for head in zip(*self.factors(layer, tokens), strict=True)])

    def _copied(
        self,
        values: Float[Tensor, "token d_head"],
        writes: Float[Tensor, "d_head d_model"],
        tokens: Int[Tensor, " token"],
    ) -> Bool[Tensor, " token"]:
        """A token leaves the contest once five others have beaten it, which for most is in the first chunk."""
        writes = writes.contiguous()
        own = (values * product(self.unembedding[tokens], writes)).sum(-1, keepdim=True)
        alive, beaten = torch.arange(len(tokens), device=own.device), own.new_zeros(len(tokens))
        start, width = 0, 256
        while start < len(self.unembedding) and len(alive):
            logits = product(values[alive], product(self.unembedding[start : start + width], writes))
            columns = tokens[alive] - start
            inside = ((columns >= 0) & (columns < logits.shape[1])).nonzero()[:, 0]
            logits[inside, columns[inside]] = -torch.inf
            beaten[alive] += logits.ge_(own[alive]).sum(-1)
            alive = alive[beaten[alive] < TOP]
            start, width = start + width, max(256, min(2 * width, 2**20 // max(1, len(alive))))
        return beaten < TOP
