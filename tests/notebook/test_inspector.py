import numpy as np
import pytest
import torch

import perturbprop as pp
from perturbprop.engine.base import Engine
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
        return explorer.heatmap.data[0].z

    tour()
    monkeypatch.setattr(Engine, "run", None)
    np.testing.assert_array_equal(tour(), torch.eye(3, 4))
    assert (explorer.inspection.info["layer"], explorer.inspection.info["head"]) == (2, 3)


@pytest.mark.hub
@pytest.mark.browser
def test_tokens_stay_text_and_keep_their_own_rows(gpt2, model, page, tmp_path):
    pair = pp.Pairs.from_texts(gpt2, HOSTILE, HOSTILE.replace("<b>bold</b>", "<i>$y$</i>é"))[0]
    scores = pp.head_scores(model, ["some text"])
    grid = scores.frame.drop(columns=["layer", "head"]).sample(144, replace=True, random_state=0)
    scores = type(scores)(grid.assign(layer=np.arange(144) // 12, head=np.arange(144) % 12), {})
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
