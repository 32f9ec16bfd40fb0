"""Edges written the slow, obvious way on plain Hugging Face: each receiver's input is rebuilt from its senders."""

import re
from contextlib import ExitStack

import torch

from tests import oracle


def _modules(hf, layer):
    block = oracle.blocks(hf)[layer]
    attention = oracle._first(block, "attn", "attention", "self_attn")
    gemma = hasattr(block, "pre_feedforward_layernorm")
    olmo = hf.config.model_type == "olmo2"
    return {
        "attention": attention,
        "out": oracle._first(attention, "c_proj", "dense", "o_proj"),
        "norm": None if olmo else oracle._first(block, "ln_1", "input_layernorm"),
        "mlp_norm": None
        if olmo
        else oracle._first(block, "pre_feedforward_layernorm", "ln_2", "post_attention_layernorm"),
        "attention_post": block.post_attention_layernorm if gemma or olmo else None,
        "mlp_end": block.post_feedforward_layernorm if gemma or olmo else block.mlp,
        "block": block,
    }


def run(hf, tokens, other=None, edges=(), rows=None, share=1):
    """Logits and each sender's output. `edges` carry `other`'s outputs, at the (own, other) positions `rows`."""
    outputs, heads, inputs = {}, hf.config.num_attention_heads, {}

    def gained(receiver, like):
        total = torch.zeros_like(like)
        for sender, end in edges:
            if end == receiver:
                total[0, rows[:, 0]] += share * (other[sender][rows[:, 1]] - outputs[sender][rows[:, 0]])
        return total

    def attach(stack, layer):
        parts = _modules(hf, layer)

        def entered(_, given):
            inputs[layer] = given[0]
            outputs.setdefault("input", given[0][0])

        def head_outputs(module, given, out):
            z = given[0][0]
            for head, part in enumerate(torch.eye(heads).repeat_interleave(z.shape[-1] // heads, 1).to(z)):
                own = module.forward(z * part) - module.forward(0 * z)
                if (norm := parts["attention_post"]) is not None:
                    gain = norm.weight + (hf.config.model_type == "gemma2")
                    own = own * gain * (out[0].square().mean(-1, keepdim=True) + hf.config.rms_norm_eps).rsqrt()
                outputs[f"a{layer}.h{head}"] = own

        def projected(kind):
            def edit(values):
                values, count = (
                    values.clone(),
                    heads if kind == "q" else getattr(hf.config, "num_key_value_heads", heads),
                )
                width, own = values.shape[-1] // count, oracle._find(parts["attention"], f"{kind}_proj")
                for _, receiver in set(edges):
                    if found := re.fullmatch(rf"a{layer}\.h(\d+)<{kind}>", receiver):
                        x = inputs[layer] + gained(receiver, inputs[layer])
                        x = x if parts["norm"] is None else parts["norm"].forward(x)
                        new = (own or oracle._first(parts["attention"], "c_attn", "query_key_value")).forward(x)
                        new = new if own else new[..., oracle._joint_columns(hf.config, new.shape[-1], kind)]
                        part = slice(int(found[1]) * width, (int(found[1]) + 1) * width)
                        values[..., part] = new[..., part]
                return values

            return edit

        reader = parts["mlp_norm"] or parts["block"].mlp
        stack.enter_context(parts["block"].register_forward_pre_hook(entered))
        stack.enter_context(parts["out"].register_forward_hook(head_outputs))
        stack.enter_context(
            parts["mlp_end"].register_forward_hook(lambda _, __, y: outputs.update({f"m{layer}": y[0]}))
        )
        stack.enter_context(reader.register_forward_pre_hook(lambda _, x: (x[0] + gained(f"m{layer}", x[0]),)))
        for kind in "qkv":
            stack.enter_context(oracle.editing(hf, kind, layer, projected(kind)))

    with ExitStack() as stack:
        for layer in range(len(oracle.blocks(hf))):
            attach(stack, layer)
        stack.enter_context(oracle.editing(hf, "residual", layer, lambda x: x + gained("logits", x)))
        return oracle.logits(hf, tokens), outputs


def patched(hf, pair, edges, into=0, share=1):
    """The logits of one side with these (sender, receiver) edges patched."""
    other, rows = run(hf, pair.tokens[1 - into])[1], pair.alignment.flip(1) if into else pair.alignment
    return run(hf, pair.tokens[into], other, edges, rows, share)[0]
