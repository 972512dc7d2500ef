import pytest

from leafspot import Report


@pytest.fixture
def no_figures(monkeypatch):
    """Save reports without plots, whose rendering takes most of the time."""
    monkeypatch.setattr(Report, "figures", lambda _: {})
