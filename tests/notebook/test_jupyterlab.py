import pytest

from tests.jupyter import click_head, jupyterlab, open_and_run


@pytest.fixture
def lab(tmp_path):
    with jupyterlab(tmp_path) as server:
        yield server


@pytest.mark.browser
def test_a_click_changes_the_inspected_head(page, lab, model_folder, tmp_path):
    code = (
        f"import perturbprop as pp\nmodel = pp.load_model({model_folder!r})\n"
        "pp.explore(model, pp.perturb(model, ['$x$ <b>the cat</b> sat on the mat'], 'word', 0.2))"
    )
    open_and_run(page, lab, tmp_path, code)
    for measure, layer, head in (("entropy change, this pair", 2, 1), ("copying score", 0, 3)):
        page.get_by_label("Measure").select_option(measure)
        page.wait_for_timeout(1500)
        click_head(page, layer, head, 3, 4)
        page.wait_for_selector(f".pp-facts h3:text-is('Head {layer}.{head}')")
        page.wait_for_selector(f".gtitle:has-text('Head {layer}.{head} of')")
    assert "$x$ <b>the cat</b>" in page.locator(".pp-diff").text_content()
    assert not [problem for problem in page.problems if problem.startswith("http")]
