import pytest

import perturbprop as pp
from perturbprop.inputs.display import visible
from tests.models import tiny
from tests.studies import HOSTILE, cheap

DRAWN = (
    "[...document.querySelectorAll('.plot')].map(plot => plot.querySelectorAll('.hm image, "
    ".scatterlayer .trace, .boxlayer .trace').length)"
)


def test_findings_come_from_the_data(study):
    top = study.patching.select(metric="kl").summary().sort_values("recovery").iloc[-1]
    assert any(
        f"head {top['layer']}.{top['head']} " in line and f"{top['recovery']:.1%}" in line for line in study.findings
    )
    kl = study.behavior.select(perturbation=["typo", "token"]).summary("kl").sort_values("mean").iloc[-1]
    assert any(
        f"most under {kl['perturbation']} 30%" in line and f"{kl['mean']:.3g}" in line for line in study.findings
    )


def test_layers_without_attention_are_reported_as_such(tmp_path):
    results = cheap(tiny("lfm2")[0], analyses=["behavior", "geometry", "attention", "patching"]).run(tmp_path)
    assert any("Patching head 1." in line for line in results.findings)
    assert not any("nan" in line.split() for line in results.findings)
    page = (tmp_path / "report.html").read_text(encoding="utf-8")
    assert "Some attention values are missing for 10 pairs: this layer has no attention." in page


@pytest.mark.browser
def test_every_figure_is_drawn_offline(study, page):
    page.goto((study.folder / "report.html").as_uri())
    page.wait_for_function(f"{DRAWN}.every(Boolean)")
    assert len(page.evaluate(DRAWN)) == 13
    assert not page.problems


@pytest.mark.browser
def test_users_text_stays_text(model, page, tmp_path):
    pairs = [(HOSTILE, HOSTILE.replace("bold", "<i>"))]
    named = pp.Model(model.bridge, "<b>$m$</b>")
    results = pp.Study(models=named, pairs=pairs, generate=1).run(tmp_path)
    page.goto((results.folder / "report.html").as_uri())
    page.wait_for_function(f"{DRAWN}.every(Boolean)")
    assert page.evaluate("window.hacked") is None
    shown = page.locator(".pp-diff > div").nth(1).text_content()
    assert shown.endswith(visible(HOSTILE))
    assert page.locator(".gtitle").first.text_content().endswith("<b>$m$</b>")
    assert not page.problems
