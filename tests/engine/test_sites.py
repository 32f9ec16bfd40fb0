"""Every site of the table, on every engine and architecture, against plain Hugging Face hooks."""

from dataclasses import replace

import numpy as np
import pandas as pd
import pytest
import torch

import perturbprop as pp
from perturbprop.engine.batch import Batch, Row
from perturbprop.engine.generation import Prompt, generate
from perturbprop.engine.patches import Patch
from perturbprop.graph.sites import SITES, Node
from tests import oracle
from tests.models import ARCHITECTURES, FUSED, boot, tiny, tiny_hf

ENGINES = [*((kind, "fused") for kind in FUSED), *((kind, "hooks") for kind in ARCHITECTURES)]
REFUSED = {("mixtral", "neuron"): "no neuron", **{(kind, "pattern"): "but not change it" for kind in ("gptj", "opt")}}


def ragged(model, texts, by_index):
    """Three pairs of different lengths and first edits, all longer than the tiny models' sliding windows."""
    if not by_index:
        clean = [texts[0][:90], texts[1][:75], texts[2][:100]]
        return pp.Pairs.from_texts(
            model, clean, [t[:i] + "zqx" + t[i + 1 :] for t, i in zip(clean, (70, 45, 62), strict=True)]
        )
    clean = [list(range(300 + 50 * n, 300 + 51 * n)) for n in (18, 15, 20)]
    return pp.Pairs.from_tokens(
        model, clean, [[*t[:i], 99, *t[i + 1 :]] for t, i in zip(clean, (14, 8, 12), strict=True)]
    )


def cell(row):
    unit = row.neuron if row.component == "neuron" else row.head
    return row.component, row.layer, None if pd.isna(unit) else int(unit)


def selection(site):
    return {"component": site.name} | (
        {"neurons" if site.divided_into == "neuron" else "heads": 1} if site.divided_into else {}
    )


@pytest.mark.parametrize(("kind", "engine"), ENGINES)
def test_every_site_under_a_shared_prefix_in_a_ragged_batch(texts, monkeypatch, kind, engine):
    model, hf = pp.load_model(tiny(kind)[0], engine=engine), tiny(kind)[1]
    with model.session() as running:
        assert running.resume_names, "the probe found that this model cannot be resumed"
    batches, make = [], Batch.of
    monkeypatch.setattr(Batch, "of", lambda rows, device: batches.append(rows) or make(rows, device))
    for site in SITES.values():
        pairs = ragged(model, texts, site.spans_keys)
        if (kind, site.name) in REFUSED:
            with pytest.raises(pp.InputError, match=REFUSED[kind, site.name]):
                pp.patch(model, pairs, **selection(site))
            continue
        batches.clear()
        frame = pp.patch(model, pairs, **selection(site)).frame
        patched = max((rows for rows in batches if rows[0].patches), key=len)
        assert len({len(row.tokens) for row in patched}) > 1
        assert site.spans_keys or len({row.start for row in patched} - {0}) > 1
        assert (frame["patched"] - frame["perturbed"]).abs().max() > 5e-4, site.name
        for row in frame.itertuples():
            pair = pairs[row.sample]
            clean = oracle.logits(hf, pair.clean_tokens)[pair.compared[:, 0]]
            with oracle.patching(hf, pair.clean_tokens, [cell(row)], pair.alignment):
                truth = oracle.kl(clean, oracle.logits(hf, pair.perturbed_tokens)[pair.compared[:, 1]])
            assert row.patched == pytest.approx(truth, abs=1e-4), row


@pytest.mark.parametrize(("kind", "engine"), [("gpt_neox", "fused"), ("qwen2", "fused"), ("qwen3", "hooks")])
@pytest.mark.parametrize("site", SITES.values(), ids=list(SITES))
def test_attribution_is_the_slope_at_every_site(texts, kind, engine, site):
    model, hf = pp.load_model(tiny(kind)[0], engine=engine), tiny_hf(kind).double()
    pairs = ragged(model, texts, site.spans_keys)
    layer = 0 if site.first_layer_only else 1
    for row in pp.patch(model, pairs, method="attribution", layers=layer, **selection(site)).frame.itertuples():
        pair = pairs[row.sample]
        clean = oracle.logits(hf, pair.clean_tokens)[pair.compared[:, 0]]
        values = []
        for share in (1e-2, -1e-2):
            with oracle.patching(hf, pair.clean_tokens, [cell(row)], pair.alignment, share=share):
                values.append(oracle.kl(clean, oracle.logits(hf, pair.perturbed_tokens)[pair.compared[:, 1]]))
        assert row.patched - row.perturbed == pytest.approx((values[0] - values[1]) / 2e-2, abs=5e-4, rel=1e-2)


@pytest.mark.parametrize("method", ["exact", "attribution", "integrated"])
@pytest.mark.parametrize("kind", ["gpt2", "mistral"])
def test_batches_change_results_only_by_rounding(texts, kind, method):
    model, options = pp.load_model(tiny(kind)[0]), {"component": ["head", "k", "mlp"], "method": method}
    pairs, metrics = ragged(model, texts, False), ["kl", pp.LogitDiff(7, 9)]
    together, alone = (pp.patch(replace(model, memory_gb=gb), pairs, metrics, **options).frame for gb in (1, 1e-6))
    pd.testing.assert_frame_equal(together, alone, atol=1e-4)


@pytest.mark.parametrize("kind", ARCHITECTURES)
def test_ragged_generation_matches_hugging_face(kind):
    bridge, hf = tiny(kind)
    prompts = [torch.arange(300, 300 + length) for length in (17, 4, 11)]
    with pp.load_model(bridge, engine="hooks").session() as engine:
        found = generate(engine, map(Prompt, engine.run(prompts, engine.prefix_names)), 5)
    assert found == [oracle.continuation(hf, prompt, 5) for prompt in prompts]


def test_a_length_dependent_rotary_embedding_is_not_resumed_past_its_switch():
    factors = {"short_factor": [1.0] * 4, "long_factor": [4.0] * 4, "original_max_position_embeddings": 16}
    hf = tiny_hf(
        "phi3",
        original_max_position_embeddings=16,
        rope_parameters={"rope_type": "longrope", "rope_theta": 100.0, **factors},
    )
    bridge, clean = boot(hf), [list(range(300, 300 + n)) for n in (14, 16, 18)]
    pairs = pp.Pairs.from_tokens(bridge, clean, [[*ids[:9], 5, 6, *ids[10:]] for ids in clean])
    for pair, row in zip(
        pairs, pp.patch(bridge, pairs, pp.LogitDiff(7, 9), heads=[(1, 0)]).frame.itertuples(), strict=True
    ):
        with oracle.patching(hf, pair.clean_tokens, [("head", 1, 0)], pair.alignment[pair.alignment[:, 0] >= 9]):
            logits = oracle.logits(hf, pair.perturbed_tokens)[-1]
        assert row.patched == pytest.approx(float(logits[7] - logits[9]), abs=1e-4)


@pytest.mark.parametrize("engine", ["fused", "hooks"])
def test_an_engine_refuses_what_it_would_not_apply(model, engine):
    tokens, places = torch.arange(300, 310), np.array([6])
    with pp.load_model(model, engine=engine).session() as running:
        (base,) = running.run([tokens], [*running.resume_names, "blocks.1.attn.hook_q"])
        early = Patch(Node("q", 1, 0), places, base["q", 1], places)
        for row, name, message in [
            (Row(tokens), "blocks.1.hook_absent", "has no activation"),
            (Row(tokens, base, 5), "blocks.1.attn.hook_pattern", "rows that start at 0"),
            (Row(tokens, base, 5, 3, [early]), "blocks.1.attn.hook_z", "resumes after a site that it patches"),
        ]:
            with pytest.raises(ValueError, match=message):
                running.forward(Batch.of([row], running.device), {name: lambda x: x})
