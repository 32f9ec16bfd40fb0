"""What users wait for: the demo, the command line, the report and the notebooks."""

import shutil
import subprocess
import sys
import tempfile
from pathlib import Path

import nbformat
import numpy as np

import perturbprop as pp
from benchmarks.harness import GPT2, benchmark, loaded, report, timed
from benchmarks.limits import in_own_process, peak_gb
from tests.jupyter import click_head, jupyterlab, open_and_run
from tests.models import save_tiny

# From the press of the mouse button to the first frame after the last of the figures is drawn.
STOPWATCH = """() => {
    document.addEventListener("mousedown", () => { window.pressed = performance.now(); window.took = 0; }, true);
    new MutationObserver(() =>
        requestAnimationFrame(() => setTimeout(() => { window.took = performance.now() - window.pressed; }))
    ).observe(document.querySelector(".pp-explorer"), { childList: true, subtree: true });
}"""


def run(*arguments):
    """The seconds that a command takes."""
    return timed(
        lambda: subprocess.run([sys.executable, "-m", "perturbprop", *arguments], capture_output=True, check=True)
    )[0]


def run_demo(out):
    from perturbprop.cli import main

    try:
        main(["run", str(Path(__file__).parents[1] / "data" / "demo.toml"), "--out", out, "--no-progress"])
    except SystemExit as stop:
        assert not stop.code
    return peak_gb()


@benchmark
def demo(texts):
    """what make demo runs, into an empty folder"""
    with tempfile.TemporaryDirectory() as out:
        seconds, peak = timed(lambda: in_own_process(run_demo, out))
    report("seconds", seconds, most=180)
    report("peak GB", peak, most=4)


@benchmark
def interfaces(texts):
    """seconds for --help, and for Python's part in switching heads on GPT-2 at 128 tokens"""
    report("--help", min(run("--help") for _ in range(3)), most=0.5)
    model = loaded(GPT2)
    pairs = pp.perturb(model, texts[:2], "token", 0.3)
    scores = pp.head_scores(model, pairs, progress=False)
    explorer = pp.explore(model, pairs, scores=scores)
    report(
        "explore: switching heads",
        np.median([timed(lambda i=i: explorer.select(i, i))[0] for i in range(12)]),
        most=0.2,
    )
    times = [timed(lambda i=i: pp.inspect_head(model, pairs[0], i, i, scores=scores).plot())[0] for i in range(12)]
    report("inspect_head and its figure", np.median(times), most=0.2)


@benchmark
def reports(texts):
    """perturbprop report on 300 passages and 18 conditions, from a tiny model with GPT-2's 144 heads"""
    with tempfile.TemporaryDirectory() as scratch:
        model = save_tiny(Path(scratch, "model"), hidden_size=24, num_hidden_layers=12, num_attention_heads=12)
        study = pp.Study(models=model, texts=texts[:300], rates=[0.05, 0.3, 0.5], max_tokens=32, generate=0)
        folder = study.run(Path(scratch, "study"), progress=False).folder
        report("seconds", run("report", folder), most=20)
        report("MB", (folder / "report.html").stat().st_size / 1e6, most=15)


@benchmark
def notebooks(texts):
    """seconds to run each notebook as it is, from starting its kernel"""
    from nbclient import NotebookClient

    for path in sorted((Path(__file__).parents[1] / "notebooks").glob("*.ipynb")):
        client = NotebookClient(nbformat.read(path, 4), timeout=600, resources={"metadata": {"path": path.parent}})
        report(path.name, timed(client.execute)[0], most=180)


@benchmark
def clicking(texts):
    """seconds from a click on a head to the last redraw: GPT-2, 128 tokens, JupyterLab in headless Chromium"""
    from playwright.sync_api import sync_playwright

    code = (
        "import perturbprop as pp\nmodel = pp.load_model('gpt2')\n"
        f"pp.explore(model, pp.perturb(model, {texts[:1]!r}, 'token', 0.3))"
    )
    with tempfile.TemporaryDirectory() as folder, jupyterlab(Path(folder)) as lab, sync_playwright() as playwright:
        browser = playwright.chromium.launch(executable_path=shutil.which("chromium"), args=["--disable-gpu"])
        page, times = browser.new_page(viewport={"width": 1500, "height": 1900}), []
        open_and_run(page, lab, Path(folder), code)
        page.wait_for_timeout(3000)
        page.evaluate(STOPWATCH)
        for head in range(12):
            click_head(page, head, head)
            page.wait_for_timeout(1000)
            times.append(page.wait_for_function("window.took").json_value() / 1000)
    report("median", np.median(times), most=0.2, detail=f"slowest {max(times):.3g}")
