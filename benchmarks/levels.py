"""Comparing, studies, copying scores and perturbing, against the scripts that one would write without the package."""

import tempfile
from itertools import cycle, islice

import torch
from rapidfuzz.distance import Levenshtein

import perturbprop as pp
from benchmarks.harness import GPT2, benchmark, loaded, plain, report_speedup, timed
from perturbprop.analyses.heads.copying import OVCircuits
from perturbprop.analyses.heads.scores import copying_tokens
from perturbprop.inputs.perturbations.kinds import PAPER_PERTURBATIONS


def plain_behavior(tokenizer, tokens, logits):
    logs = [side.log_softmax(-1) for side in logits]
    nll = [-side[:-1].gather(1, ids[1:, None]).mean() for side, ids in zip(logs, tokens, strict=True)]
    kl = (logs[0].exp() * (logs[0] - logs[1])).sum(-1).mean()
    return *nll, kl, Levenshtein.normalized_distance(*(tokenizer.decode(side.argmax(-1)) for side in logits))


def plain_geometry(clean, perturbed):
    """CKA and cosine of [layer, pos, d_model] states."""
    found = []
    for x, y in zip(clean, perturbed, strict=True):
        keep = x.var(0).argsort()[:-5]
        x, y = x[:, keep], y[:, keep]
        k, m = ((side - side.mean(0)) @ (side - side.mean(0)).T for side in (x, y))
        found.append(((k * m).sum() / k.norm() / m.norm(), torch.cosine_similarity(x, y).mean()))
    return found


def plain_dimension(states):
    found = []
    for cloud in torch.cat(states, 1):
        points = cloud[torch.randperm(len(cloud))[:500]].double()
        nearest = torch.cdist(points, points).topk(3, largest=False).values
        found.append(500 / (nearest[:, 2] / nearest[:, 1]).log().sum())
    return found


@torch.no_grad()
def plain_group(tokenizer, pairs, run, batch):
    """Every measure of 8 pairs but the CKA floor. `run` gives logits, states and patterns of a batch."""
    clouds = [], []
    for start in range(0, len(pairs), batch):
        tokens = [torch.stack([pair.tokens[side] for pair in pairs[start : start + batch]]) for side in (0, 1)]
        logits, states, patterns = zip(*map(run, tokens), strict=True)
        for row in range(len(tokens[0])):
            plain_behavior(
                tokenizer, [side[row].to(logits[0].device) for side in tokens], [side[row] for side in logits]
            )
            plain_geometry(states[0][:, row], states[1][:, row])
            for cloud, side in zip(clouds, states, strict=True):
                cloud.append(side[:, row])
        for pattern in (*patterns[0], *patterns[1]):
            rows = pattern[:, :, 1:]
            (
                -(rows * (rows + 1e-12).log()).sum(-1) / torch.arange(2, rows.shape[-1] + 1, device=rows.device).log()
            ).mean(-1)
    return [plain_dimension(cloud) for cloud in clouds]


@benchmark
def compare(texts):
    """GPT-2, three levels without generation, per pair; times as fast as run_with_cache and plain torch"""
    model = loaded(GPT2)
    pairs = pp.perturb(model, texts[:32], "token", 0.3)

    def run(tokens):
        logits, cache = model.bridge.run_with_cache(
            tokens, names_filter=lambda name: name.endswith(("resid_post", "pattern"))
        )
        return (
            logits,
            torch.stack([cache["resid_post", i] for i in range(12)]),
            [cache["pattern", i] for i in range(12)],
        )

    theirs = min(timed(lambda b=b: plain_group(model.bridge.tokenizer, pairs[:8], run, b))[0] for b in (1, 2, 4)) / 8
    for size, target in ((32, 3), (8, None)):
        ours = timed(lambda size=size: pp.compare(model, pairs[:size], generate=0, progress=False), 2)[0] / size
        report_speedup(f"{size} pairs", ours, theirs, target)


@benchmark
def study(texts):
    """GPT-2, 18 conditions under paper, behavior and geometry, per pair; times as fast as a Hugging Face script"""
    model, hf = loaded(GPT2), plain(GPT2)

    def run(tokens):
        out = hf(tokens.to(hf.device), output_hidden_states=True)
        return out.logits, torch.stack(out.hidden_states[1:]), []

    # The script's cost is the same in every condition, so it is timed on one, at each batch size.
    pairs = pp.perturb(model, texts[:8], "char", 0.3, protocol="paper")
    seconds = {b: timed(lambda b=b: plain_group(model.bridge.tokenizer, pairs, run, b))[0] / 8 for b in (2, 1, 4)}
    settings = {"rates": [0.05, 0.3, 0.5], "protocol": "paper", "generate": 0, "analyses": ["behavior", "geometry"]}
    with tempfile.TemporaryDirectory() as out:
        ours = timed(lambda: pp.Study(models=model, texts=texts[:64], **settings).run(out, progress=False))[0] / (
            64 * 18
        )
    report_speedup("64 passages, with the store and the report", ours, seconds[1], 5)
    report_speedup("  against the script at its best batch size", ours, min(seconds.values()))


@benchmark
@torch.no_grad()
def copying(texts):
    """GPT-2, 5,000 tokens, 144 heads; times as fast as the unfactored product, which is timed on two heads"""
    model = loaded(GPT2)
    bridge, tokens = model.bridge, copying_tokens(model, 0).to(model.bridge.W_E.device)

    def unfactored(layer, head):
        attention = bridge.blocks[layer].attn
        written = bridge.W_E[tokens] @ (attention.W_V[head] @ attention.W_O[head])
        return (
            torch.cat([(rows @ bridge.W_U).topk(5).indices for rows in written.split(500)]).eq(tokens[:, None]).any(1)
        )

    theirs = 72 * timed(lambda: [unfactored(0, 0), unfactored(11, 3)])[0]
    for protocol in ("paper", "aligned"):
        with model.session() as engine:
            circuits = OVCircuits(engine, protocol)
            ours, _ = timed(lambda c=circuits: [c.copied(layer, tokens) for layer in range(12)])
        report_speedup(protocol, ours, theirs, 12)


@benchmark
def perturbing(texts):
    """10,000 passages at 30%; times as fast as nlpaug plus tokenizing both sides. nlpaug is timed on 1,000"""
    import nlpaug.augmenter.char as chars
    import nlpaug.augmenter.word as words

    model = loaded(GPT2)
    # Both get texts that fit the window, so that both perturb the same amount.
    windows = [pair.clean_text for pair in pp.perturb(model, texts, "token", 0, max_tokens=126)]
    passages = [f"{index} {text}" for index, text in enumerate(islice(cycle(windows), 10_000))]
    everywhere = {"aug_char_p": 0.3, "aug_word_p": 1, "aug_word_max": None, "aug_char_max": None, "min_char": 1}
    peers = {
        "char": chars.RandomCharAug(action="substitute", **everywhere),
        "typo": chars.KeyboardAug(**everywhere),
        "word": words.RandomWordAug("substitute", aug_p=0.3, aug_max=None, target_words=model.vocabulary.word_pool),
        "shuffle": words.RandomWordAug("swap", aug_p=0.3, aug_max=None),
    }
    # nlpaug's synonyms need NLTK's data. Its word substitution, the same loop without tagging, bounds their time.
    peers["synonym"] = peers["word"]
    for kind in PAPER_PERTURBATIONS:
        ours, pairs = timed(lambda kind=kind: pp.perturb(model, passages, kind, 0.3))
        edited = [pair.perturbed_text for pair in pairs]
        theirs = timed(lambda edited=edited: [model.bridge.tokenizer(side) for side in (passages, edited)])[0]
        if kind in peers:
            theirs += 10 * timed(lambda kind=kind: peers[kind].augment(passages[:1000]))[0]
        report_speedup(kind if kind in peers else f"{kind}, against tokenizing alone", ours, theirs, 1)
