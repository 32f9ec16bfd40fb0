"""Each head's OV circuit, W_E W_V W_O W_U, which says what attending to a token does to the logits.

As a matrix it would be vocabulary by vocabulary, so it is kept factored through d_head.
"""

import torch
from einops import rearrange
from jaxtyping import Bool, Float, Int
from torch import Tensor, nn
lazy from transformer_lens.model_bridge import TransformerBridge

from perturbprop.engine.architecture import affine, is_quantized, is_spread, linear_part
from perturbprop.engine.base import Engine
from perturbprop.engine.kernels.products import product

TOP_K = 5  # a head copies a token if that token's own logit is among so many largest
# The vocabulary is scanned in chunks that start this small, and that grow up to this many logits in all.
_FIRST_CHUNK = 256
_MOST_LOGITS_AT_ONCE = 2**20


def why_undefined(bridge: TransformerBridge) -> str:
    """Returns why the OV circuit cannot be formed for this model, or "" if it can."""
    if bridge.embed.original_component.weight.shape[1] != bridge.cfg.d_model:
        return "copying needs embeddings as wide as the residual stream"
    if not hasattr(bridge, "ln_final") and bridge.cfg.normalization_type is not None:
        return "copying needs a residual stream that is not normalized after every addition"
    if is_spread(bridge):
        return "copying needs all weights on one device"
    if is_quantized(bridge):
        return "copying needs weights that are not quantized"
    return ""


class OVCircuits:
    """The OV circuits of a model: with raw weights under `paper`, and with the norms folded in under `aligned`."""

    def __init__(self, engine: Engine, protocol: str) -> None:
        self.engine = engine
        self.bridge = engine.bridge
        self.folds_norms = protocol == "aligned"
        self.embedding, _ = affine(self.bridge.embed)
        self.unembedding, _ = affine(self.bridge.unembed)

    def _through_norm(self, owner: nn.Module, name: str, x: Float[Tensor, "*batch d_model"]) -> Tensor:
        """Applies the linear part of a norm, if the model has that norm and the protocol folds it in."""
        norm = getattr(owner, name, None)
        if norm is None or not self.folds_norms:
            return x
        return linear_part(self.engine.norm_of(norm), x.shape[-1], x.device)(x)

    def factors(
        self, layer: int, tokens: Int[Tensor, " token"]
    ) -> tuple[Float[Tensor, "head token d_head"], Float[Tensor, "head d_head d_model"]]:
        """Returns each head's values for these tokens, and its map from values to the unembedding's input."""
        block = self.bridge.blocks[layer]
        w_v = block.attn.W_V.detach().float()
        w_o = block.attn.W_O.detach().float()
        embedded = self._through_norm(block, "ln1", self.embedding[tokens].float())
        values = product(embedded, rearrange(w_v, "kv_head d_model d_head -> (kv_head d_head) d_model").contiguous())
        values = rearrange(values, "token (kv_head d_head) -> kv_head token d_head", kv_head=len(w_v))
        values = values.repeat_interleave(len(w_o) // len(w_v), dim=0)  # a group of heads shares its values
        written = self._through_norm(block, "ln1_post", w_o)  # Gemma 2 also normalizes the attention's output
        return values, self._through_norm(self.bridge, "ln_final", written)

    def logits(self, layer: int, head: int, tokens: Int[Tensor, " token"]) -> Float[Tensor, "token vocab"]:
        """Returns what attending to each token adds to every logit."""
        values, output_maps = self.factors(layer, tokens)
        return product(values[head] @ output_maps[head], self.unembedding)

    def copied(self, layer: int, tokens: Int[Tensor, " token"]) -> Bool[Tensor, "head token"]:
        """Returns whether each token is in the top 5 of its own row. Ties count against it, as in a dead head."""
        own_rows = self.unembedding[tokens]
        copied = []
        for values, output_map in zip(*self.factors(layer, tokens), strict=True):
            output_map = output_map.contiguous()
            own_logits = (values * product(output_map, own_rows).T).sum(-1, keepdim=True)
            copied.append(self._copied_by_head(values, output_map, tokens, own_logits))
        return torch.stack(copied)

    def _copied_by_head(
        self,
        values: Float[Tensor, "token d_head"],
        output_map: Float[Tensor, "d_head d_model"],
        tokens: Int[Tensor, " token"],
        own_logits: Float[Tensor, "token 1"],
    ) -> Bool[Tensor, " token"]:
        """Scans the vocabulary in chunks, and stops scoring a token once five logits reach its own.

        Such a token cannot be in the top 5, and for most tokens that is known after the first chunk.
        """
        n_larger = own_logits.new_zeros(len(tokens))
        undecided = torch.arange(len(tokens), device=own_logits.device)
        start = 0
        width = _FIRST_CHUNK
        while start < len(self.unembedding) and len(undecided):
            logits = _logits(values[undecided], output_map, self.unembedding[start : start + width])
            # A token does not compete with itself.
            own_columns = tokens[undecided] - start
            (in_chunk,) = ((own_columns >= 0) & (own_columns < logits.shape[1])).nonzero(as_tuple=True)
            logits[in_chunk, own_columns[in_chunk]] = -torch.inf
            n_larger[undecided] += logits.ge_(own_logits[undecided]).sum(-1)
            undecided = undecided[n_larger[undecided] < TOP_K]
            start += width
            width = max(_FIRST_CHUNK, min(2 * width, _MOST_LOGITS_AT_ONCE // max(1, len(undecided))))
        return n_larger < TOP_K


def _logits(
    values: Float[Tensor, "token d_head"],
    output_map: Float[Tensor, "d_head d_model"],
    unembedding: Float[Tensor, "chunk d_model"],
) -> Float[Tensor, "token chunk"]:
    """Multiplies the three in the cheaper order, which depends on whether there are fewer tokens than d_head."""
    if len(values) < len(output_map):
        return product(values @ output_map, unembedding)
    return values @ product(output_map, unembedding)
