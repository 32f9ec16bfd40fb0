import inspect

import numpy as np
import plotly.io
import pytest

import perturbprop as pp


def test_positions_carry_their_tokens_and_only_those_asked_for_are_drawn(model):
    pairs = pp.Pairs.from_texts(model, ["a <b> cat sat on it", "a <b> cat sat by it"], ["i <b> cat sat on it"] * 2)
    labels = pairs[0].clean_labels
    figure = pp.patch(model, pairs, component="residual", by_position=True, positions=[2, 6]).plot()
    assert figure.data[0].z.shape == (3, 2)
    assert figure.layout.xaxis.ticktext == tuple(f"{labels[i].replace('>', '&gt;')} {i}" for i in (2, 6))
    assert "n = 2" in figure.data[0].text[0][0]
    assert figure.layout.title.text.endswith("your own pairs, KL, the residual stream</span>")


def test_only_large_significant_cells_are_ringed_and_grey_is_explained(study):
    table = study.attention.select(perturbation="token", rate=0.3)
    frame = table.frame.assign(entropy_delta=0.01 + np.random.default_rng(0).normal(0, 1e-4, len(table.frame)))
    frame.loc[(frame["layer"] == 1) & (frame["head"] == 2), "entropy_delta"] -= 1
    frame.loc[(frame["layer"] == 0) & (frame["head"] == 0), "entropy_delta"] = np.nan
    traces = {trace.name: trace for trace in type(table)(frame, table.info).plot().data}
    assert (list(traces["large and significant"].y), list(traces["large and significant"].x)) == ([1], [2])
    assert traces["missing"].showlegend


def test_a_signature_hover_gives_the_value_of_its_colour(study):
    heatmap = study.signatures.plot().data[0]
    assert heatmap.text[0][0].split("<br>")[1] == f"{heatmap.z[0][0]:.3g}"


@pytest.mark.parametrize("bad", ["nonsense", "layer", ["cka"], -5, ""])
def test_a_bad_argument_to_plot_gets_one_line(study, bad):
    for name in ("geometry", "dimension", "attention", "head_scores", "patching", "across_models"):
        plot = getattr(study, name).plot
        for argument in inspect.signature(plot).parameters:
            with pytest.raises(pp.InputError) as error:
                plot(**{argument: bad})
            assert "\n" not in str(error.value)


def test_notebooks_get_no_button_that_uploads(study, monkeypatch):
    monkeypatch.setattr(plotly.io.renderers, "default", "plotly_mimetype")
    bundle = study.behavior.plot()._repr_mimebundle_()
    assert bundle["application/vnd.plotly.v1+json"]["config"]["showSendToCloud"] is False
