import pytest
from hypothesis import settings

import perturbprop as pp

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
