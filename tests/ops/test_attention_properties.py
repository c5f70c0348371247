"""Attention's options in drawn combinations, against float64."""

import attention_support
import pytest

from ck_mlir.ops.attention import DenseAttention
from support import reseed

CHIPS = ("gfx942", "gfx1201", "gfx950", "gfx1100", "gfx90a", "gfx908")
KINDS = ("dense", "varlen", "paged")
pytestmark = pytest.mark.filterwarnings("error")  # such as a spill, or the iree pipeline


@pytest.fixture
def where(request, seed, kind):
    return request.config.getoption("--device") or f"emulator:{CHIPS[(seed + 2 * KINDS.index(kind)) % len(CHIPS)]}"


@pytest.fixture(autouse=True)
def _run_time_sizes(monkeypatch, seed):
    """Eager calls on dense tensors would leave no size to run time before their third."""
    if seed % 2:
        monkeypatch.setattr(DenseAttention, "_PATIENCE", {("bmn", "n", "mn")[seed // 2 % 3]: 0})


@pytest.mark.draws(6)
@pytest.mark.parametrize("kind", KINDS)
def test_results(where, kind, seed):
    attention_support.drawn(reseed([seed, 1]), kind).check(where)


@pytest.mark.draws(3)
@pytest.mark.parametrize("kind", KINDS[:2])
def test_gradients(where, kind, seed):
    attention_support.drawn(reseed([seed, 2]), kind).check_gradients(where)
