import numpy as np
import pytest
import torch

from embedgauge.engine.sorting import count_at_most, keep_largest


@pytest.mark.parametrize("dtype", [np.int32, np.int64])
@pytest.mark.parametrize("count", [1, 2, 15, 16, 17, 255, 256, 300, 4096])
def test_counts_include_ties_and_the_extremes(device, dtype, count):
    random, most = np.random.default_rng(count), np.iinfo(dtype).max
    pool = np.array([0, most, *random.integers(0, most, 20 + count // 4)], dtype)
    for width in (1, 8, 61):
        keys, marks = random.choice(pool, (5, width)), np.sort(random.choice(pool, (5, count)))
        found = count_at_most(*(torch.as_tensor(each, device=device) for each in (keys, marks)))
        assert found.tolist() == (keys[:, None] <= marks[..., None]).sum(axis=2).tolist()


@pytest.mark.parametrize("dtype", [torch.float32, torch.float64])
@pytest.mark.parametrize("count", [1, 2, 3, 16, 100])
@pytest.mark.parametrize("axis", [0, 1])
def test_the_largest_are_kept_across_tiles(device, dtype, count, axis):
    values = np.random.default_rng(count).integers(-30, 30, (6, 70))
    values[0].sort()
    kept = torch.full((6, count), -99, dtype=dtype, device=device)
    for tile in np.split(values, [1, 40], axis=1):
        tile = np.ascontiguousarray(tile if axis else tile.T)
        keep_largest(kept, torch.as_tensor(tile, dtype=dtype, device=device), axis)
    expected = np.sort(np.hstack([values, np.full((6, count), -99)]))[:, -count:]
    assert kept.sort(dim=1).values.tolist() == expected.tolist()
