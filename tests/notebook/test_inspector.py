import numpy as np
import pytest
import torch

import perturbprop as pp
from perturbprop.engine.base import Engine
from perturbprop.notebook.inspector import SOURCES
from tests import oracle
from tests.models import boot, tiny, tiny_hf
from tests.studies import HOSTILE


def test_inspection_matches_compare_and_hugging_face(model, texts):
    pairs = pp.perturb(model, texts[:1], "typo", 0.1, max_tokens=20)
    inspection, (old, _) = pp.inspect_head(model, pairs[0], layer=1, head=2), pairs[0].alignment.T
    measured = pp.compare(model, pairs, levels="attention").attention.select(layer=1, head=2).frame.iloc[0]
    summary = inspection.summary().set_index("metric")
    assert summary.loc["entropy_delta", "mean"] == pytest.approx(measured["entropy_delta"], abs=1e-6)
    pattern = oracle.run(tiny("gpt2")[1], pairs[0].clean_tokens)[3][1, 2]
    np.testing.assert_allclose(inspection.patterns[0].cumsum(1), pattern.cumsum(1)[old][:, old], atol=1e-5)
    assert summary["rank"].count() == 4
    np.testing.assert_allclose(
        inspection.plot().data[2].z, inspection.patterns[1] - inspection.patterns[0], atol=5.1e-5
    )
    with pytest.raises(pp.InputError, match="from 0 to 3"):
        pp.inspect_head(model, pairs[0], layer=1, head=4)


@torch.no_grad()
def test_promoted_tokens_and_edited_weights(texts):
    hf = tiny_hf("gpt2")
    bridge = boot(hf)
    pair = pp.perturb(bridge, texts[:1], "token", max_tokens=20, protocol="paper")[0]
    before = pp.inspect_head(bridge, pair, 0, 1)
    source, attention = pair.clean_tokens[before.promoted["position"][0]], hf.transformer.h[0].attn
    logits = hf.lm_head(hf.transformer.wte(source) @ attention.c_attn.weight[:, 72:80] @ attention.c_proj.weight[8:16])
    assert before.promoted["promotes"][0] == pair.vocabulary.labels(logits.topk(5).indices.tolist())
    bridge.blocks[0].attn.W_Q.data[1] = 0
    assert np.abs(pp.inspect_head(bridge, pair, 0, 1).patterns - before.patterns).max() > 0.1


def test_the_explorer_runs_nothing_twice(model, texts, monkeypatch):
    explorer = pp.explore(
        model, pp.perturb(model, texts[:2], "word", max_tokens=12), measures={"mine": torch.eye(3, 4)}
    )

    def tour():
        for pair in (1, 0):
            explorer.pair.value = pair
            for measure in explorer.measure.options:
                explorer.measure.value = measure
                explorer.select(2, 3)
        return explorer._screen.overview

    shown = tour()
    for engine in Engine.__subclasses__():
        monkeypatch.setattr(engine, "run", None)
    assert tour() == shown
    assert (explorer.inspection.info["layer"], explorer.inspection.info["head"]) == (2, 3)


@torch.no_grad()
def test_the_explorer_shows_nothing_stale(texts, monkeypatch):
    bridge = boot(tiny_hf("gpt2"))
    explorer = pp.explore(bridge, pp.perturb(bridge, texts[:1], "token", max_tokens=12))
    explorer.select(0, 1)
    old = explorer._screen.overview, explorer._screen.head["patterns"]
    bridge.blocks[0].attn.W_Q.data[1] = 0
    explorer.select(0, 1)
    assert explorer._screen.overview != old[0]
    assert explorer._screen.head["patterns"] != old[1]

    def interrupted(*_, **__):
        assert "Computing" in explorer._screen.overview
        raise KeyboardInterrupt

    monkeypatch.setattr("perturbprop.notebook.explorer.patch", interrupted)
    explorer.measure.value = "KL recovery, all pairs (estimated)"
    assert "Interrupted" in explorer._screen.overview
    assert "button" not in explorer._screen.overview


def test_the_explorer_takes_only_this_models_heads(model, texts):
    pairs = pp.perturb(model, texts[:1], "token", max_tokens=8)
    others = pp.head_scores(pp.Model(model.bridge, "another"), ["some text"])
    for options, message in (
        ({"measures": {"m": pp.patch(model, pairs, component="residual", by_position=True)}}, "not one value a head"),
        ({"measures": [torch.eye(3, 4)]}, "must be a dict"),
        ({"measures": {"m": torch.eye(3)}}, "3 layers by 4 heads"),
        ({"measures": {"m": others}}, "came from another"),
        ({"scores": others}, "came from another"),
    ):
        with pytest.raises(pp.InputError, match=message):
            pp.explore(model, pairs, **options)


def test_attends_most_to_names_the_token_that_got_the_attention(model):
    pair = pp.Pairs.from_texts(model, "the man was in the house", "the man wzqxs in the house")[0]
    for head in range(4):
        named = pp.inspect_head(model, pair, 1, head).promoted
        clean, perturbed = (oracle.run(tiny("gpt2")[1], tokens)[3][1, head] for tokens in pair.tokens)
        for row in named.itertuples():
            side = int(row.side == "perturbed")
            received = (clean, perturbed)[side][pair.alignment[:, side]].sum(0)
            assert row.position in (received[1:].argsort(descending=True)[:SOURCES] + 1).tolist()
            assert row.token == (pair.clean_labels, pair.perturbed_labels)[side][row.position]


@pytest.mark.hub
@pytest.mark.browser
def test_tokens_stay_text_and_keep_their_own_rows(gpt2, model, page, tmp_path):
    pair = pp.Pairs.from_texts(gpt2, HOSTILE, HOSTILE.replace("<b>bold</b>", "<i>$y$</i>é"))[0]
    scores = pp.head_scores(model, ["some text"])
    grid = scores.frame.drop(columns=["layer", "head"]).sample(144, replace=True, random_state=0)
    scores = type(scores)(grid.assign(model=gpt2.name, layer=np.arange(144) // 12, head=np.arange(144) % 12), {})
    inspection = pp.inspect_head(gpt2, pair, 4, 11, scores=scores)
    figure = inspection.plot().update_yaxes(tickmode="linear")
    (tmp_path / "page.html").write_text(
        f"<meta charset=utf-8>{inspection.facts_html()}{pair._repr_html_()}{figure.to_html(full_html=False)}", "utf-8"
    )
    page.goto((tmp_path / "page.html").as_uri())
    page.wait_for_selector(".ytick text")
    ticks = page.locator(".ytick text").all_text_contents()
    assert len(ticks) == len(pair.alignment)
    shown = "".join(tick.rsplit(" ", 1)[0] for tick in reversed(ticks)).replace("\u2068", "").replace("\u2069", "")
    for part in ("</script><script>", "$x$", "😀", "שלום", "the the the\\n", "&amp;"):
        assert part in shown
    assert page.evaluate("window.hacked") is None
    assert not page.problems
