import pytest


@pytest.fixture(autouse=True)
def _same_tensors():
    pytest.importorskip("torch").manual_seed(0)


@pytest.fixture
def interpreted(monkeypatch):
    """For what is decided before any kernel is lowered."""
    pytest.importorskip("torch_support").interpreting(monkeypatch)
    return "cpu"
