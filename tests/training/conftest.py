import pytest

from rawkernels.model._training.history import History

PLOT = History.plot


@pytest.fixture(scope="module", autouse=True)
def without_plots():
    """Drawing is three quarters of a tiny run, so in this process only tests that take `plots` do it."""
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(History, "plot", lambda self, path: None)
        yield


@pytest.fixture
def plots(monkeypatch):
    monkeypatch.setattr(History, "plot", PLOT)
