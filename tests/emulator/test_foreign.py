"""Machine code from another compiler, so that the emulator is not only tested on what our own pipelines emit."""

from pathlib import Path

import numpy as np

from ck_mlir import emulator


def test_a_matmul_that_triton_compiled_for_gfx942() -> None:
    hsaco = (Path(__file__).parent / "foreign" / "triton_matmul.hsaco").read_bytes()
    m, n, k = 100, 80, 112  # Ragged against its 64x64x32 blocks.
    random = np.random.default_rng(0)
    a, b = (random.standard_normal(shape).astype(np.float16) for shape in ((m, k), (k, n)))
    c = np.full((m, n), np.nan, np.float32)
    unused_scratch = [0, 0]  # Triton gives every kernel two more pointers.
    report = emulator.launch(hsaco, [a, b, c, m, n, k, *unused_scratch], grid=(2, 2), dynamic_lds_bytes=8192)
    np.testing.assert_allclose(c, a.astype(float) @ b.astype(float), atol=1e-4)
    assert report.mma_count * 32 * 32 * 8 == 128**3
