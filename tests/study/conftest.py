import pytest

from perturbprop.study.results import StudyResults


@pytest.fixture
def no_report(monkeypatch):
    """Drawing the report takes most of a tiny study's time, and tests of what gets computed do not read it."""
    monkeypatch.setattr(StudyResults, "write_report", lambda self: None)
