import nbformat
import pytest

from tests.jupyter import click_head, jupyterlab, open_and_run

LONG, SHORT = "$x$ <b>the cat</b> sat on the mat, and then it went to sleep", "a dog ran off"
SCREEN = """() => [...document.querySelectorAll('.pp-explorer')].map(view => [
  view.innerText, view.querySelector('.pp-chosen').dataset.head,
  ...[...view.querySelectorAll('button')].map(cell => cell.title + cell.style.background),
  ...[...view.querySelectorAll('canvas')].map(canvas => canvas.toDataURL())])"""


@pytest.fixture
def lab(tmp_path):
    with jupyterlab(tmp_path) as server:
        yield server


def windows(page):
    return page.locator(".pp-explorer").first.locator("canvas").evaluate_all("all => all.map(c => c.dataset.window)")


@pytest.mark.browser
def test_the_screen_follows_the_pair_head_and_measure(page, lab, model_folder, tmp_path):
    code = (
        f"import torch, perturbprop as pp\nmodel = pp.load_model({model_folder!r})\n"
        f"pairs = pp.perturb(model, {[LONG, SHORT]!r}, 'word', 0.3)\n"
        "pp.head_scores(model, ['some text'])\n"
        "two = {'first': torch.eye(3, 4), 'second': -torch.eye(3, 4)}\n"
        "explorer = pp.explore(model, pairs, measures={'two': two})\n"
        "explorer.select(1, 1)\ndisplay(explorer, explorer)"
    )
    open_and_run(page, lab, tmp_path, code)
    view = page.locator(".pp-explorer").first
    page.wait_for_function("document.querySelectorAll('.pp-explorer canvas').length === 6")
    first, second = page.evaluate(SCREEN)
    assert first == second
    assert "Head 1.1" in first[0]
    assert "$x$ <b>the cat</b>" in view.locator(".pp-diff").text_content()
    assert not page.locator(".pp-still:visible").count()

    tokens = view.locator(".pp-text span")
    tokens.nth(3).hover()
    shades = tokens.evaluate_all("all => all.map(span => span.style.background)")
    assert not shades[1].endswith(" 0)")
    assert shades[4].endswith(" 0)")

    page.get_by_label("Measure").first.select_option("two")
    view.get_by_text("second").wait_for()
    page.get_by_label("Measure").first.select_option("copying score")
    view.get_by_text("second").wait_for(state="detached")

    canvas, whole = view.locator("canvas").nth(1), windows(page)
    size = canvas.bounding_box()["width"]
    canvas.drag_to(
        canvas, source_position={"x": 0.8 * size, "y": 0.6 * size}, target_position={"x": 0.95 * size, "y": 0.72 * size}
    )
    assert len(set(windows(page))) == 1
    assert windows(page) != whole
    page.get_by_label("Pair").first.select_option(index=1)
    view.locator(".pp-diff", has_text=SHORT).wait_for()
    assert windows(page)[0] == f"0,0,{tokens.count() // 2}"

    click_head(page, 2, 3)
    before = page.evaluate(SCREEN)
    page.evaluate("window.jupyterapp.commands.execute('docmanager:save')")
    page.reload()
    page.wait_for_function("document.querySelectorAll('.pp-explorer canvas').length === 6", timeout=90_000)
    assert page.evaluate(SCREEN) == before

    page.evaluate("void window.jupyterapp.commands.execute('application:toggle-left-area')")
    for width in (1440, 1280, 390):
        page.set_viewport_size({"width": width, "height": 1500})
        page.wait_for_timeout(500)
        assert view.evaluate("view => view.getBoundingClientRect().left + view.scrollWidth") <= width
    assert not page.problems

    saved = [output.get("data", {}) for output in nbformat.read(tmp_path / "a.ipynb", 4).cells[0].outputs]
    assert sum("application/vnd.jupyter.widget-view+json" in data for data in saved) == 2  # and no progress bar
    page.goto("about:blank")
    page.set_content(next(data["text/html"] for data in saved if "pp-still" in data.get("text/html", "")))
    assert page.locator(".pp-still button:visible").count() == 12
