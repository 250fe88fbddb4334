import numpy as np
import pytest
import torch

from embedgauge.engine import row_sums

WIDTHS = [1, 7, 8, 15, 16, 17, 100]


@pytest.mark.parametrize("width", WIDTHS)
def test_lengths_neither_overflow_nor_vanish(device, width):
    scales = np.array([[0], [1e-40], [1], [1e37]])
    vectors = (np.random.default_rng(width).normal(size=(4, width)) * scales).astype(np.float32)
    found = row_sums.lengths(torch.as_tensor(vectors, device=device)).numpy(force=True)
    np.testing.assert_allclose(found, np.linalg.norm(vectors.astype(float), axis=1), rtol=1e-14)


@pytest.mark.parametrize("width", WIDTHS)
def test_hashes_are_the_same_on_every_device_and_for_both_zeros(device, width):
    random = np.random.default_rng(width)
    vectors = random.normal(size=(4, width)).astype(np.float32)
    multipliers = random.integers(-(1 << 63), 1 << 63, width)
    vectors[0] = 0
    expected = vectors.view(np.int32) @ multipliers
    vectors[0] = -0.0
    given = (torch.as_tensor(each, device=device) for each in (vectors, multipliers))
    assert row_sums.hashes(*given).tolist() == expected.tolist()


@pytest.mark.parametrize("dtype", [np.float32, np.float64])
def test_roots_are_summed_within_each_run(device, dtype):
    ends = np.cumsum(WIDTHS)
    roots = np.random.default_rng(0).integers(0, 1000, (3, ends[-1]))
    given = (torch.as_tensor(each, device=device) for each in ((roots**2).astype(dtype), ends))
    expected = np.add.reduceat(roots, ends - WIDTHS, axis=1)
    np.testing.assert_allclose(row_sums.root_sums(*given).numpy(force=True), expected, rtol=1e-7)
