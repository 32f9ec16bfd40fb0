"""`ResidualStream`: how senders write to a model's residual stream and how receivers read it, from its own modules."""

from collections.abc import Callable, Iterator, Mapping
from functools import cache

import torch
from einops import einsum, rearrange
from jaxtyping import Float
from torch import Tensor

from perturbprop.engine.architecture import affine, is_quantized, is_spread, layers_with, linear_part, node_counts
from perturbprop.engine.base import Engine
from perturbprop.errors import InputError
from perturbprop.graph.edges import INPUT, Graph
from perturbprop.graph.sites import hook_name, hook_names

type Residual = Float[Tensor, "*pos d_model"]
type Activations = Mapping[str, Tensor]  # by hook name
type HeadWeights = Float[Tensor, "head d_head d_model"]

# For each kind of receiver, this is the activation that it makes of the normalized stream.
RECEIVED_AT = frozendict(q="q", k="k", v="v", mlp="mlp_in")

# The probe's two ways of computing an activation may differ by this share of its norm.
_FLOAT32_TOLERANCE = 2e-3
_NATIVE_TOLERANCE = 0.1


class ResidualStream:
    """A model's senders and receivers, with the weights and norms between them and the stream.

    A short probe finds out how the model is wired. It refuses a model whose stream is not the sum of its heads and
    MLPs, or is not read through a norm.

    Attributes:
        graph: The senders, receivers and edges.
        receiver_kinds: The kinds of receiver in each block.
        sender_names: The activations from which the senders' outputs can be worked out.
        receiver_names: The activations that the receivers make, and those that they read.
        rescales_attention: Whether what attention adds is more than the sum of its heads. Granite scales it, and
            Gemma 2 and OLMo 2 normalize it.
    """

    def __init__(self, engine: Engine, model_name: str) -> None:
        if len(engine.attention_layers) < engine.n_layers:
            raise InputError(
                f"Edges join heads and MLPs, and some layers of {model_name} have no attention: patch nodes."
            )
        if is_spread(engine.bridge):
            raise InputError(f"Edges need all weights of {model_name} on one device: load it without a device_map.")
        if is_quantized(engine.bridge):
            raise InputError(f"Edges read the weights of {model_name}, which are quantized: patch nodes.")
        self.engine = engine
        self.blocks = list(engine.bridge.blocks)
        self._output_norm = cache(self._find_output_norm)

        layers = range(engine.n_layers)
        has_mlps = bool(layers_with(engine.bridge, "mlp_out"))
        self.receiver_kinds = [kind for kind in RECEIVED_AT if has_mlps or kind != "mlp"]
        sent = ["z", "attn_out", "mlp_out"] if has_mlps else ["z", "attn_out"]
        received = [RECEIVED_AT[kind] for kind in self.receiver_kinds]
        self.sender_names = [INPUT.hook, *hook_names(sent, layers)]
        self.receiver_names = hook_names(["resid_pre", "attn_out", *received], layers)
        self.receiver_names.append(hook_name("resid_post", layers[-1]))

        if not self._probe_wiring(has_mlps):
            raise InputError(
                f"The heads and MLPs of {model_name} do not simply add to and read its residual stream: patch nodes."
            )
        for activation in received:
            engine.check_writable(hook_name(activation, 0))

    # Finding the wiring

    def _probe_wiring(self, has_mlps: bool) -> bool:
        """Sets `rescales_attention` and `graph`, and returns whether they reproduce the model's own activations."""
        engine = self.engine
        tokens = torch.linspace(1, min(engine.d_vocab - 1, 5000), 4).long()
        activations = engine.run([tokens], [*self.sender_names, *self.receiver_names])[0].activations
        sum_of_heads = self._unscaled_head_outputs(0, activations).sum(-2)
        self.rescales_attention = not self._agree(sum_of_heads, activations[hook_name("attn_out", 0)])
        counts = node_counts(engine.bridge)
        for parallel in (False, True):
            self.graph = Graph(engine.n_layers, counts["head"], counts["kv_head"], has_mlps, parallel)
            if self._reproduces(activations):
                return True
        return False

    def _agree(self, computed: Tensor, expected: Tensor) -> bool:
        """Returns whether two activations are the same apart from a bias, which no patch changes."""

        def without_bias(values: Tensor) -> Tensor:
            # Differences between positions cancel a bias. Position 0 is left out, as its scale would hide the rest.
            return values.flatten(1).float().diff(dim=0)[1:]

        tolerance = _NATIVE_TOLERANCE if self.engine.is_native else _FLOAT32_TOLERANCE
        error = (without_bias(computed) - without_bias(expected)).norm()
        return bool(error <= tolerance * without_bias(expected).norm())

    def _reproduces(self, activations: Activations) -> bool:
        last = self.graph.n_layers - 1
        total = torch.stack([outputs.sum(-2) for outputs in self.sender_outputs(activations)]).sum(0)
        if not self._agree(total, activations[hook_name("resid_post", last)]):
            return False
        for layer in {0, last}:
            for kind in self.receiver_kinds:
                received = self.norm(kind, layer)(self.input_of(kind, layer, activations))
                if kind != "mlp":
                    weights = self.input_weights(kind, layer)
                    received = einsum(received, weights, "pos d_model, head d_head d_model -> pos head d_head")
                if not self._agree(received, activations[hook_name(RECEIVED_AT[kind], layer)]):
                    return False
        return True

    # Receivers

    def norm(self, kind: str, layer: int) -> Callable[[Residual], Residual]:
        """Returns what a receiver applies to the stream. A parallel block may have one norm, and OLMo 2 has none."""
        names = ("ln2", "ln1") if kind == "mlp" else ("ln1",)
        for name in names:
            if (norm := getattr(self.blocks[layer], name, None)) is not None:
                return self.engine.norm_of(norm)
        return lambda residual: residual

    def input_of(self, kind: str, layer: int, activations: Activations) -> Residual:
        """Returns the stream as a kind of receiver finds it."""
        before_block = activations[hook_name("resid_pre", layer)]
        if kind != "mlp" or self.graph.parallel:
            return before_block
        return before_block + activations[hook_name("attn_out", layer)][: len(before_block)]

    def input_weights(self, kind: str, layer: int) -> HeadWeights:
        """Returns the weights by which a layer's queries, keys or values read the normalized stream.

        Half-precision ones are widened anew for each call, so that no more than one layer's copy exists.
        """
        weight, _ = affine(getattr(self.blocks[layer].attn, kind))
        n_heads = len(self.graph.heads(layer, kind))
        return rearrange(weight, "(head d_head) d_model -> head d_head d_model", head=n_heads).to(self.engine.dtype)

    # Senders

    def _find_output_norm(self, layer: int) -> Callable[[Residual], Residual]:
        """Returns the linear part of any norm after a layer's attention."""
        engine = self.engine
        if (norm := getattr(self.blocks[layer], "ln1_post", None)) is None:
            return lambda outputs: outputs
        return linear_part(engine.norm_of(norm), engine.d_model, engine.device)

    def _unscaled_head_outputs(self, layer: int, activations: Activations) -> Float[Tensor, "*pos head d_model"]:
        z = activations[hook_name("z", layer)]
        weight, _ = affine(self.blocks[layer].attn.o)
        by_head = rearrange(weight.to(z.dtype), "d_model (head d_head) -> head d_head d_model", head=z.shape[-2])
        outputs = einsum(z, by_head, "... head d_head, head d_head d_model -> ... head d_model")
        return self._output_norm(layer)(outputs).to(z.dtype)

    def head_outputs(self, layer: int, activations: Activations) -> Float[Tensor, "*pos head d_model"]:
        """Returns each head's share of what attention adds. Any rescaling is that of the run, so the shares add up."""
        outputs = self._unscaled_head_outputs(layer, activations)
        if not self.rescales_attention:
            return outputs
        scale = activations[hook_name("attn_out", layer)].norm(dim=-1) / outputs.sum(-2).norm(dim=-1)
        return outputs * scale.nan_to_num(0)[..., None, None]

    def sender_outputs(self, activations: Activations) -> Iterator[Float[Tensor, "pos sender d_model"]]:
        """Yields what every sender adds to the stream, in their order and a few at a time."""
        yield activations[INPUT.hook].unsqueeze(-2)
        for layer in range(self.graph.n_layers):
            yield self.head_outputs(layer, activations)
            if self.graph.has_mlps:
                yield activations[hook_name("mlp_out", layer)].unsqueeze(-2)

    @property
    def floats_per_position(self) -> int:
        """How many numbers the senders write at one position."""
        return len(self.graph.senders) * self.engine.d_model
