"""Driving the explorer in a real JupyterLab, for the tests and the benchmarks."""

import json
import os
import secrets
import subprocess
import sys
import time
from contextlib import contextmanager

import nbformat


@contextmanager
def jupyterlab(folder):
    """The address of a JupyterLab on 127.0.0.1 that serves `folder`, and its token."""
    token, runtime = secrets.token_hex(), folder / "runtime"
    folders = {f"JUPYTER{name}_DIR": str(folder / name) for name in ("_CONFIG", "LAB_SETTINGS", "LAB_WORKSPACES")}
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
    environment["HF_HUB_DISABLE_PROGRESS_BARS"] = "1"  # Hugging Face's own bar is a widget too
    with subprocess.Popen([sys.executable, "-m", "jupyterlab", *options], cwd=folder, env=environment) as server:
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
    page.wait_for_selector(".pp-explorer canvas", timeout=180_000)


def click_head(page, layer, head):
    page.locator(f'.pp-explorer button[data-head="{layer}.{head}"]').first.click()
    page.wait_for_selector(f".pp-explorer h3:text-is('Head {layer}.{head}')")
