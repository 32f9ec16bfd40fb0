import os
import re
import shutil

import pytest
from hypothesis import settings

import perturbprop as pp

# The test processes divide the cores. PyTorch, which reads this once, has not been imported yet.
if processes := os.environ.get("PYTEST_XDIST_WORKER_COUNT"):
    os.environ.setdefault("OMP_NUM_THREADS", str(max(1, os.process_cpu_count() // int(processes))))

settings.register_profile("quick", max_examples=60, derandomize=True, deadline=None, database=None)
settings.load_profile("quick")


@pytest.fixture(scope="session")
def texts():
    return pp.load_texts("sample")


@pytest.fixture(scope="session")
def model():
    from tests.models import tiny

    return pp.load_model(tiny("gpt2")[0])


@pytest.fixture(scope="session")
def gpt2():
    from tests.models import pretrained

    return pretrained("openai-community/gpt2")[0]


@pytest.fixture(scope="session")
def model_folder(tmp_path_factory):
    from tests.models import save_tiny

    return save_tiny(tmp_path_factory.mktemp("models") / "tiny")


@pytest.fixture(scope="session")
def study(model_folder, tmp_path_factory):
    """An uninterrupted run of every analysis."""
    from tests.studies import small

    return small(model_folder).run(tmp_path_factory.mktemp("study"), progress=False)


@pytest.fixture
def hub_at(tmp_path):
    """Gives the environment of a process whose Hub is at a local port, with none of this machine's Hub settings."""
    others = {name: value for name, value in os.environ.items() if not name.startswith("HF_")}
    return lambda port: others | {"HF_ENDPOINT": f"http://127.0.0.1:{port}", "HF_HOME": str(tmp_path)}


@pytest.fixture
def chromium():
    path = shutil.which("chromium") or shutil.which("chromium-browser") or shutil.which("google-chrome")
    if path is None and not os.environ.get("CI"):
        pytest.skip("needs Chromium on PATH")
    return path


@pytest.fixture
def browser(chromium):
    from playwright.sync_api import sync_playwright

    with sync_playwright() as playwright:
        yield playwright.chromium.launch(executable_path=chromium, args=["--disable-gpu", "--disable-quic"])


@pytest.fixture
def page(browser):
    """A page that can reach nothing but files and 127.0.0.1. `page.problems` lists errors and attempts."""
    page = browser.new_page(viewport={"width": 1400, "height": 1500})
    page.problems = []

    def refuse(route):
        page.problems.append(route.request.url)
        route.abort()

    page.route(re.compile(r"^https?://(?!127\.0\.0\.1[:/])"), refuse)
    page.on("pageerror", lambda error: page.problems.append(str(error)))
    page.on("console", lambda message: message.type == "error" and page.problems.append(message.text))
    yield page
    page.close()
