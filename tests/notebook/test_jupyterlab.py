import json
import os
import secrets
import subprocess
import sys
import time

import nbformat
import pytest


@pytest.fixture
def lab(tmp_path):
    """The address of a JupyterLab on 127.0.0.1 that serves `tmp_path`, and its token."""
    token, runtime = secrets.token_hex(), tmp_path / "runtime"
    folders = {f"JUPYTER{name}_DIR": str(tmp_path / name) for name in ("_CONFIG", "LAB_SETTINGS", "LAB_WORKSPACES")}
    options = [
        "--no-browser",
        "--ip=127.0.0.1",
        "--ServerApp.port=0",
        "--allow-root",
        "--LabApp.expose_app_in_browser=True",
        "--LabApp.news_url=",
        "--LabApp.extension_manager=readonly",
        "--LabApp.check_for_updates_class=jupyterlab.NeverCheckForUpdate",
    ]
    environment = os.environ | folders | {"JUPYTER_RUNTIME_DIR": str(runtime), "JUPYTER_TOKEN": token}
    with subprocess.Popen([sys.executable, "-m", "jupyterlab", *options], cwd=tmp_path, env=environment) as server:
        try:
            for _ in range(600):
                time.sleep(0.1)
                if found := [path for path in runtime.glob("jpserver-*.json") if path.stat().st_size]:
                    break
            yield json.loads(found[0].read_text())["url"], token
        finally:
            server.terminate()


def open_and_run(page, lab, folder, code):
    kernel = {"kernelspec": {"name": "python3", "display_name": "Python 3"}}
    nbformat.write(
        nbformat.v4.new_notebook(cells=[nbformat.v4.new_code_cell(code)], metadata=kernel), folder / "a.ipynb"
    )
    page.goto(f"{lab[0]}lab/tree/a.ipynb?token={lab[1]}")
    page.wait_for_function(
        "window.jupyterapp?.shell.currentWidget?.sessionContext?.kernelDisplayStatus === 'idle'", timeout=90_000
    )
    page.evaluate("void window.jupyterapp.commands.execute('notebook:run-all-cells')")
    page.wait_for_selector(".js-plotly-plot .hm image", timeout=180_000)


def click_head(page, layer, head, layers, heads):
    box = page.locator(".js-plotly-plot .nsewdrag").first.bounding_box()
    x, y = box["x"] + box["width"] * (head + 0.5) / heads, box["y"] + box["height"] * (layer + 0.5) / layers
    page.mouse.move(x, y, steps=3)
    page.wait_for_timeout(400)
    page.mouse.click(x, y)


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
