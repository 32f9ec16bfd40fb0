import json
import re

import pytest

import perturbprop as pp
from perturbprop.inputs.display import visible
from tests.models import tiny
from tests.studies import HOSTILE

DRAWN = (
    "[...document.querySelectorAll('.plot')].map(plot => plot.querySelectorAll('.hm image, "
    ".scatterlayer .trace, .boxlayer .trace, .barlayer .trace').length)"
)
# Pairs of texts in one figure that cover each other. Slanted ones are left out, since their boxes overstate them.
OVERPRINTS = """[...document.querySelectorAll('.plot')].flatMap(plot => {
  const texts = [...plot.querySelectorAll('.infolayer text, .xtick text, .ytick text')]
    .filter(text => text.textContent && !/rotate\\((?!0,|-?90,)/.test(text.getAttribute('transform') ?? ''))
    .map(text => [text.textContent, text.getBoundingClientRect()]);
  const cover = (a, b) => Math.min(a.right, b.right) - Math.max(a.left, b.left) > 3
    && Math.min(a.bottom, b.bottom) - Math.max(a.top, b.top) > 3;
  return texts.flatMap(([one, a], i) => texts.slice(0, i).filter(([, b]) => cover(a, b)).map(([two]) => [one, two]));
})"""


def open_whole(page, study):
    page.goto((study.folder / "report.html").as_uri())
    for summary in page.locator("body > details > summary").all():
        summary.click()
    page.wait_for_function(f"{DRAWN}.every(Boolean)")


def figures(study):
    page = (study.folder / "report.html").read_text(encoding="utf-8")
    return [json.loads(text) for text in re.findall(r'<script type="application/json">(.*?)</script>', page)]


@pytest.mark.browser
@pytest.mark.parametrize("width", [390, 1280, 1440])
def test_every_figure_is_drawn_offline_and_fits(study, page, width):
    page.set_viewport_size({"width": width, "height": 900})
    open_whole(page, study)
    assert len(page.evaluate(DRAWN)) == 14
    assert page.evaluate("document.documentElement.scrollWidth") <= width
    assert page.evaluate(OVERPRINTS) == []
    assert not page.problems


@pytest.mark.browser
def test_the_first_screen_answers_and_the_rest_opens(study, page):
    page.set_viewport_size({"width": 1280, "height": 800})
    page.goto((study.folder / "report.html").as_uri())
    assert page.locator("#Findings li").all_text_contents() == study.findings[:4]
    box = page.locator("#Findings .plot").bounding_box()
    assert box["y"] + box["height"] < 800
    assert {"typo", "KL", "Head 0.1", "Recovery"} <= set(page.locator("#Findings dt").all_text_contents())
    with page.expect_download() as download:
        page.locator("#Findings .download").click()
    assert download.value.path().read_text("utf-8").startswith("<svg")

    open_whole(page, study)
    assert not re.findall(r"\w+_\w+", " ".join(page.locator("th, li, figcaption").all_text_contents()))
    folded = page.locator("#Patching details")
    folded.locator("summary").click()
    assert folded.locator("tbody tr:visible").count() == len(study.patching.summary()) - 10

    worst = study.behavior.select(perturbation="token", rate=0.3).frame.nlargest(2, "kl")["sample"].tolist()
    page.get_by_label("Condition").select_option("token 30%")
    for sample in worst:
        assert f"passage {sample}, KL" in page.locator(".pair:visible p").text_content()
        page.get_by_role("button", name="Next").click()
    assert not page.problems


@pytest.mark.browser
def test_users_text_stays_text(model, page, tmp_path):
    pairs = [(HOSTILE, HOSTILE.replace("bold", "<i>")), ("", "")]
    named = pp.Model(model.bridge, "<b>$m$</b>")
    open_whole(page, pp.Study(models=named, pairs=pairs, generate=1).run(tmp_path))
    assert page.evaluate("window.hacked") is None
    shown = page.locator(".pp-diff > div").nth(1).text_content()
    assert shown.endswith(visible(HOSTILE))
    assert "<b>$m$</b>" in page.locator(".gtitle").first.text_content()
    assert page.locator("#Data table").last.locator("td").nth(2).text_content() == "1"  # the excluded passage
    assert not page.problems


@pytest.mark.browser
def test_right_to_left_text_keeps_its_order_and_emoji_stay_whole(model, page):
    clean = "שלום עולם טוב מאוד 🇮🇱 👍🏽"
    pair = pp.Pairs.from_texts(model, clean, clean.replace("ל", "x", 1).replace("ט", "y"))[0]
    page.set_content(pair._repr_html_())
    lefts = (
        page.locator(".pp-diff > div")
        .nth(3)
        .evaluate(
            """line => { const walker = document.createTreeWalker(line, NodeFilter.SHOW_TEXT), lefts = [];
        while (walker.nextNode()) for (const { index } of walker.currentNode.data.matchAll(/[א-תxy]/g)) {
          const range = new Range();
          range.setStart(walker.currentNode, index), range.setEnd(walker.currentNode, index + 1);
          lefts.push(range.getBoundingClientRect().left);
        } return lefts }"""
        )
    )
    assert len(lefts) == 16  # with the x of <|endoftext|>
    assert lefts == sorted(lefts, reverse=True)
    assert "endoftext" not in "".join(page.locator("span[dir=rtl]").all_text_contents())
    assert "🇮🇱" in page.content()
    assert "👍🏽" in page.content()


def test_two_models_on_short_pairs_draw_only_what_they_have(model, tmp_path):
    other = pp.Model(tiny("llama")[0], "other")
    pairs = [(f"When Mary and John {verb}, John gave", f"When Mary and John {verb}, Mary gave") for verb in "abcd"]
    results = pp.Study(models=[model, other], pairs=pairs, generate=0).run(tmp_path)
    by_topic = {}
    for figure in figures(results):
        assert figure["data"]
        by_topic.setdefault(figure["layout"]["title"]["text"].split("<br>")[0], []).append(figure["layout"])
    assert "Cosine with clean, by depth" in by_topic
    for topic in ("Entropy change of each head", "Recovery from patching into the perturbed run"):
        first, second = by_topic[topic]
        assert first["coloraxis"]["cmax"] == second["coloraxis"]["cmax"]
    one = pp.Study(models=model, pairs=pairs[:1], generate=0).run(tmp_path / "one")
    assert "are 95% intervals" not in (one.folder / "report.html").read_text(encoding="utf-8")
