"""The measures written the slow, obvious way on plain Hugging Face. Nothing here calls the package."""

from contextlib import ExitStack, contextmanager

import numpy as np
import torch
from scipy.spatial.distance import cdist
from scipy.stats import entropy
from torch.overrides import TorchFunctionMode


def blocks(hf):
    return _first(getattr(hf.base_model, "decoder", hf.base_model), "h", "layers")


def _first(owner, *names):
    return next(getattr(owner, name) for name in names if hasattr(owner, name))


def _find(owner, *names):
    return next((getattr(owner, name) for name in names if hasattr(owner, name)), None)


class _Softmax(TorchFunctionMode):
    """Edits the attention pattern of the module that is running, as [batch, query, head and key]."""

    def __init__(self, edit):
        super().__init__()
        self.edit, self.on = edit, False

    def __torch_function__(self, function, types, arguments=(), options=None):
        out = function(*arguments, **options or {})
        if self.on and function is torch.nn.functional.softmax:
            return self.edit(out.transpose(1, 2).flatten(2)).unflatten(2, (out.shape[1], -1)).transpose(1, 2)
        return out


def _joint_columns(config, width, part):
    """Where q, k or v lies in a joint projection's output."""
    heads, which = config.num_attention_heads, "qkv".index(part)
    if config.model_type in ("gpt_neox", "bloom"):
        return torch.arange(width).view(heads, 3, -1)[:, which].flatten()
    return torch.arange(width).split([config.hidden_size, *[(width - config.hidden_size) // 2] * 2])[which]


@contextmanager
def editing(hf, component, layer, edit):
    """Pass one site through `edit`, as [1, pos, width], with any heads side by side."""
    block = blocks(hf)[layer]
    attention, mlp = _find(block, "attn", "attention", "self_attn", "self_attention"), getattr(block, "mlp", block)
    projection = _find(attention, "c_proj", "dense", "o_proj", "out_proj")
    down = _find(mlp, "c_proj", "dense_4h_to_h", "down_proj", "fc2", "fc_out")

    def output(_, __, out):
        if isinstance(out, tuple):
            return output(_, __, out[0]), *out[1:]
        return edit(out[None])[0] if out.ndim == 2 else edit(out)

    def joint(_, __, out):
        columns = _joint_columns(hf.config, out.shape[-1], component)
        return out.index_copy(-1, columns, edit(out[..., columns]))

    with ExitStack() as stack:
        if component == "pattern":
            mode = stack.enter_context(_Softmax(edit))
            stack.enter_context(attention.register_forward_pre_hook(lambda *_: setattr(mode, "on", True)))
            stack.enter_context(attention.register_forward_hook(lambda *_: setattr(mode, "on", False)))
        elif component in ("q", "k", "v"):
            own = _find(attention, f"{component}_proj")
            module = own or _first(attention, "c_attn", "query_key_value", "qkv_proj")
            stack.enter_context(module.register_forward_hook(output if own else joint))
        elif component in ("embedding", "head", "neuron"):
            module = {"embedding": block, "head": projection, "neuron": down}[component]
            stack.enter_context(module.register_forward_pre_hook(lambda _, inputs: output(_, _, inputs)))
        else:
            module = {"attention": projection, "mlp": down or mlp, "residual": block}[component]
            stack.enter_context(module.register_forward_hook(output))
        yield


@torch.no_grad()
def logits(hf, tokens):
    return hf(tokens[None]).logits[0].double()


def activation(hf, tokens, component, layer):
    seen = []
    with editing(hf, component, layer, lambda x: seen.append(x[0].clone()) or x):
        logits(hf, tokens)
    return seen[0]


@torch.no_grad()
def run(hf, tokens):
    """Logits, the residual after each block, the final normed state, and attention patterns."""
    states = []
    with ExitStack() as stack:
        for layer in range(len(blocks(hf))):
            stack.enter_context(editing(hf, "residual", layer, lambda x: states.append(x[0].double()) or x))
        out = hf(tokens[None], output_attentions=True, output_hidden_states=True)
    return (out.logits[0].double(), states, out.hidden_states[-1][0].double(), torch.cat(out.attentions).double())


@contextmanager
def patching(hf, donor, cells, rows, value=None, share=1):
    """Set each (component, layer, head) to the donor's values. `rows` holds (donor, receiver) positions.

    With a `share`, it goes only so far towards them.
    """

    def setter(source, component, head):
        def edit(x):
            if x.shape[1] == 1:  # a generated token
                return x
            heads = getattr(hf.config, "num_key_value_heads", None) if component in ("k", "v") else None
            width = 1 if component == "neuron" else x.shape[-1] // (heads or hf.config.num_attention_heads)
            part = slice(None) if head is None else slice(head * width, (head + 1) * width)
            x = x.clone()
            own = x[0, rows[:, 1], part]
            x[0, rows[:, 1], part] = own + share * ((source[rows[:, 0], part] if value is None else value) - own)
            return x

        return edit

    sources = [activation(hf, donor, component, layer) for component, layer, _ in cells]
    with ExitStack() as stack:
        for source, (component, layer, head) in zip(sources, cells, strict=True):
            stack.enter_context(editing(hf, component, layer, setter(source, component, head)))
        yield


def surprisals(logits, tokens):
    return -logits[:-1].log_softmax(-1).gather(1, tokens[1:, None])[:, 0]


def nll(logits, tokens):
    return float(surprisals(logits, tokens).mean())


def kl(clean, other):
    return float((clean.softmax(-1) * (clean.log_softmax(-1) - other.log_softmax(-1))).sum(-1).mean())


def distance(a, b):
    row = list(range(len(b) + 1))
    for i, x in enumerate(a, 1):
        previous, row = row, [i]
        for j, y in enumerate(b, 1):
            row.append(min(previous[j] + 1, row[-1] + 1, previous[j - 1] + (x != y)))
    return row[-1] / max(len(a), len(b), 1)


def continuation(hf, tokens, steps):
    new = hf.generate(tokens[None], attention_mask=torch.ones(1, len(tokens)), max_new_tokens=steps, do_sample=False)
    return [token for token in new[0, len(tokens) :].tolist() if token != hf.config.eos_token_id]


def hsic(k, m, debiased):
    n = len(k)
    if not debiased:
        centring = np.eye(n) - 1 / n
        return np.trace(k @ centring @ m @ centring)
    k, m = k - np.diag(np.diag(k)), m - np.diag(np.diag(m))
    return np.trace(k @ m) + k.sum() * m.sum() / ((n - 1) * (n - 2)) - 2 * (k @ m).sum() / (n - 2)


def cka(x, y, debiased, drop=5):
    x, y = np.asarray(x, float), np.asarray(y, float)
    keep = np.argsort(-x.var(0))[drop:]
    k, m = x[:, keep] @ x[:, keep].T, y[:, keep] @ y[:, keep].T
    return hsic(k, m, debiased) / np.sqrt(hsic(k, k, debiased) * hsic(m, m, debiased))


def twonn(points):
    nearest = np.sort(cdist(points, points), axis=1)
    return len(points) / np.log(nearest[:, 2] / nearest[:, 1]).sum()


def mean_entropy(patterns, ends, queries):
    """[layer, head] mean normalized entropy at `queries`, with keys summed into the spans that end at `ends`."""
    values = []
    for t, query in enumerate(ends):
        if t and query in queries:
            spans = np.add.reduceat(
                patterns[:, :, query, : query + 1].numpy(), [0, *(e + 1 for e in ends[:t])], axis=-1
            )
            values.append(entropy(spans, axis=-1) / np.log(t + 1))
    return np.mean(values, axis=0)


def embedding_gradient(hf, tokens, position, counted):
    embedded = hf.get_input_embeddings()(tokens[None]).detach().requires_grad_()
    loss = surprisals(hf(inputs_embeds=embedded).logits[0], tokens)[counted].mean()
    return torch.autograd.grad(loss, embedded)[0][0, position]


def hotflip_step(hf, tokens, position, candidates, banned, counted=slice(None)):
    """The paper's step, one forward pass per candidate: the current loss, and each candidate's."""
    scores = hf.get_input_embeddings().weight.detach() @ embedding_gradient(hf, tokens, position, counted)
    scores[[*banned, int(tokens[position])]] = -torch.inf
    losses = {}
    for token in [int(tokens[position]), *scores.topk(candidates).indices.tolist()]:
        trial = tokens.clone()
        trial[position] = token
        with torch.no_grad():
            losses[token] = float(surprisals(hf(trial[None]).logits[0], trial)[counted].mean())
    return losses.pop(int(tokens[position])), losses
