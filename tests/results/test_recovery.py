"""A gap that cannot be divided by gives no recovery, and figures then show the effect and say why."""

import numpy as np
import pandas as pd
import pytest
import torch

import perturbprop as pp
from perturbprop.analyses.patching.result import Patching
from perturbprop.framework.report_items import share_colour_scales
from perturbprop.notebook.overview import head_panels, overview_html

WHY = "differ in sign"


def sweep(gaps, perturbation="p", position=None):
    """Two heads, whose effects are 0.5 and -2 and a little noise. With `position`, pair i has the first i + 1."""
    rows = pd.DataFrame(
        {"sample": sample, "head": head, "position": place, "perturbed": gap, "patched": gap - effect - sample / 100}
        for sample, gap in enumerate(gaps)
        for head, effect in enumerate([0.5, -2])
        for place in (range(sample + 1) if position else [np.nan])
    )
    labels = {"model": "m", "perturbation": perturbation, "rate": 0.3, "metric": "logit_diff", "component": "head"}
    return rows.assign(**labels, layer=0, clean=0.0, direction="clean_to_perturbed", exact=True, noise=1e-3)


def words(figure):
    return " ".join(figure.layout.title.text.replace("</span><br>", " ").replace(">", "> ").split())


def says_why(figure):
    return all(word in words(figure) for word in WHY.split())


@pytest.mark.parametrize("n", [2, 3, 4, 7, 8, 32])
def test_gaps_of_mixed_sign_are_not_divided_at_any_size(n):
    gaps = np.resize([1.0, -1.0], n)
    summary = Patching(sweep(gaps - gaps.mean() + 0.01), {}).summary()
    assert summary[["recovery", "ci_low", "ci_high"]].isna().all(axis=None)
    assert summary["reason"].str.contains(WHY).all()
    assert ((summary["effect_low"] < summary["effect"]) & (summary["effect"] < summary["effect_high"])).all()


def test_a_clear_gap_is_divided_although_one_pair_has_the_other_sign():
    assert Patching(sweep([-0.1] + [2] * 7), {}).summary()["recovery"].notna().all()


def test_a_cell_whose_own_pairs_have_mixed_gaps_is_not_divided():
    summary = Patching(sweep([2] * 8 + [-1, 1.01], position=True), {}).summary()
    assert summary.loc[summary["position"] == 0, "recovery"].notna().all()
    assert summary.loc[summary["position"] == 8, "recovery"].isna().all()


def test_only_the_panel_without_a_recovery_shows_its_effect_on_its_own_scale():
    result = Patching(pd.concat([sweep([4, 4.1], "clear"), sweep([1, -0.99], "mixed")], ignore_index=True), {})
    figure, other = result.plot(), Patching(sweep([0.1, 0.11]), {}).plot()
    share_colour_scales([figure, other])
    clear, mixed = figure.select_traces({"type": "heatmap"})
    np.testing.assert_allclose(clear.z, np.array([[0.505, -1.995]]) / 4.05)
    np.testing.assert_allclose(mixed.z, [[0.505, -1.995]])
    scale = figure.layout[mixed.coloraxis]
    assert (scale.colorbar.title.text, scale.cmax) == ("Effect (logits)<br>perturbed − patched", pytest.approx(1.995))
    assert figure.layout[clear.coloraxis].cmax == other.layout.coloraxis.cmax == pytest.approx(19)
    assert says_why(figure)
    assert not says_why(other)


def test_every_view_of_a_real_sweep_with_mixed_gaps_has_values_and_the_reason(model):
    clean, perturbed = "the old man went to the", "the olld man went to the"
    pairs = pp.Pairs.from_texts(model, [clean] * 3, [perturbed] * 3, correct=[7, 9, 7], incorrect=[9, 7, 9])
    heads, direct = (pp.patch(model, pairs, "logit_diff", receivers=one) for one in (None, "logits"))
    circuit = pp.find_circuit(model, pairs, "logit_diff", verify=3)
    curve = pp.faithfulness(model, pairs, "logit_diff", circuit, sizes=[20, 100])
    test = pp.causal_test(model, pairs, torch.eye(3, 4), metric="logit_diff", k=[1, 2], n_random=39)
    assert circuit.frame[["recovery", "exact_recovery"]].isna().all(axis=None)
    assert curve.summary()["faithfulness"].isna().all()
    together = pp.patch(model, pairs, "logit_diff", together=True)
    for figure in (heads.plot("recovery"), together.plot(), direct.plot(against=heads), curve.plot(), test.plot()):
        drawn = [trace.z if trace.type == "heatmap" else trace.y for trace in figure.data if trace.showlegend is None]
        drawn += [trace.y for trace in figure.data if trace.showlegend]
        assert drawn
        assert all(np.isfinite(np.array(values, float)).all() for values in drawn)
        assert says_why(figure)
    assert says_why(circuit.plot())
    assert says_why(pp.relate_heads(pp.head_scores(model, pairs), heads).plot())
    page = overview_html(head_panels("sweep", heads, model), model)
    assert WHY in page
    assert "missing&#10;" not in page


def test_one_pairs_gap_is_not_divided_where_single_patches_dwarf_it():
    dwarfed, sound = (Patching(sweep([gap]), {}) for gap in (0.02, 0.5))
    assert dwarfed.summary()["recovery"].isna().all()
    assert "10 times" in words(dwarfed.plot())
    assert sound.summary()["recovery"].tolist() == pytest.approx([1, -4])
