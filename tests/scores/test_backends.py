"""What every backend must do alike."""

import numpy as np
import pytest
import torch

from embedgauge.engine.backends import backend_for

WIDTHS = [1, 7, 8, 15, 16, 17, 100]


@pytest.fixture
def backend(device):
    return backend_for(torch.device(device))


@pytest.mark.parametrize("width", WIDTHS)
def test_lengths_neither_overflow_nor_vanish(backend, device, width):
    scales = np.array([[0], [1e-40], [1], [1e37]])
    vectors = (np.random.default_rng(width).normal(size=(4, width)) * scales).astype(np.float32)
    found = backend.lengths(torch.as_tensor(vectors, device=device)).numpy(force=True)
    np.testing.assert_allclose(found, np.linalg.norm(vectors.astype(float), axis=1), rtol=1e-14)


@pytest.mark.parametrize("width", WIDTHS)
def test_hashes_are_the_same_on_every_device_and_for_both_zeros(backend, device, width):
    random = np.random.default_rng(width)
    vectors = random.normal(size=(4, width)).astype(np.float32)
    multipliers = random.integers(-(1 << 63), 1 << 63, width)
    vectors[0] = 0
    expected = vectors.view(np.int32) @ multipliers
    vectors[0] = -0.0
    given = (torch.as_tensor(each, device=device) for each in (vectors, multipliers))
    assert backend.hashes(*given).tolist() == expected.tolist()


@pytest.mark.parametrize("dtype", [np.float32, np.float64])
def test_roots_are_summed_within_each_run(backend, device, dtype):
    ends = np.cumsum(WIDTHS)
    roots = np.random.default_rng(0).integers(-9, 1000, (3, ends[-1]))
    given = (
        torch.as_tensor(each, device=device) for each in ((roots * abs(roots)).astype(dtype), ends)
    )
    expected = np.add.reduceat(roots.clip(0), ends - WIDTHS, axis=1)
    np.testing.assert_allclose(backend.root_sums(*given).numpy(force=True), expected, rtol=1e-7)


@pytest.mark.parametrize("dtype", [np.int32, np.int64])
@pytest.mark.parametrize("count", [1, 2, 15, 16, 17, 255, 256, 300, 4096])
def test_counts_include_ties_and_the_extremes(backend, device, dtype, count):
    random, most = np.random.default_rng(count), np.iinfo(dtype).max
    pool = np.array([0, most, *random.integers(0, most, 20 + count // 4)], dtype)
    for width in (1, 8, 61):
        keys, marks = random.choice(pool, (5, width)), np.sort(random.choice(pool, (5, count)))
        found = backend.count_at_most(
            *(torch.as_tensor(each, device=device) for each in (keys, marks))
        )
        assert found.tolist() == (keys[:, None] <= marks[..., None]).sum(axis=2).tolist()


@pytest.mark.parametrize("dtype", [torch.float32, torch.float64])
@pytest.mark.parametrize("count", [1, 2, 3, 16, 100])
@pytest.mark.parametrize("axis", [0, 1])
def test_the_largest_are_kept_across_tiles(backend, device, dtype, count, axis):
    values = np.random.default_rng(count).integers(-30, 30, (6, 70))
    values[0].sort()
    kept = torch.full((6, count), -99, dtype=dtype, device=device)
    for tile in np.split(values, [1, 40], axis=1):
        tile = np.ascontiguousarray(tile if axis else tile.T)
        backend.keep_largest(kept, torch.as_tensor(tile, dtype=dtype, device=device), axis)
    expected = np.sort(np.hstack([values, np.full((6, count), -99)]))[:, -count:]
    assert kept.sort(dim=1).values.tolist() == expected.tolist()


@pytest.mark.parametrize("dtype", [np.float32, np.float64])
@pytest.mark.parametrize("width", ["own", "other"])
def test_the_compiled_product_is_right_at_every_edge_and_writes_nothing_else(dtype, width, request):
    from embedgauge.engine.backends.product import ROOM_BYTES, compile_product

    if width == "other":
        request.getfixturevalue("other_width")
    """LLVM splits vectors that this CPU lacks, so both register layouts are tried anywhere."""
    random, multiply = np.random.default_rng(0), compile_product(8 * dtype().itemsize)
    for height, width, depth in [(1, 1, 1), (7, 19, 385), (50, 300, 9), (157, 157, 800)]:
        left = random.integers(-9, 9, (height, depth)).astype(dtype)
        right = left if height == width else random.integers(-9, 9, (width, depth)).astype(dtype)
        out, room = np.full((height + 2, width), np.nan, dtype), np.zeros(ROOM_BYTES + 64, np.uint8)
        arrays = (each.ctypes.data for each in (left, right, out[1:], room))
        multiply(*arrays, height, width, depth, left is right)
        assert (out[1:-1] == left @ right.T).all()
        assert np.isnan(out[[0, -1]]).all()
        assert not room[ROOM_BYTES:].any()


@pytest.mark.parametrize("dtype", [np.int32, np.int64])
def test_counts_are_right_where_marks_crowd_together_or_are_all_padding(backend, device, dtype):
    random, most = np.random.default_rng(0), np.iinfo(dtype).max
    crowded = random.integers(0, 60, (4, 900)) + 10**6 * random.integers(0, 3, (4, 900)) ** 9
    keys, marks = crowded[:, :600].astype(dtype), np.sort(crowded[:, 600:]).astype(dtype)
    marks[0], marks[1], marks[2, 100:] = most, 0, most
    keys[:, :3] = -1, -most - 1, -most // 2
    found = backend.count_at_most(*(torch.as_tensor(each, device=device) for each in (keys, marks)))
    assert found.tolist() == (keys[:, None] <= marks[..., None]).sum(axis=2).tolist()
