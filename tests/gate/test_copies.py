"""Which rows count as one draw, and which only look as if they might."""

import numpy as np
import pytest
from sklearn.datasets import load_breast_cancer, load_digits, load_iris, load_wine

from embedgauge.batch import make_batch
from embedgauge.engine.copies import find_draws


def draws_of(vectors, labels=None, **more):
    return find_draws(make_batch(vectors, labels, **more))


def clusters(rows, classes, scatter=0.7, offset=0.0, dimensions=96, seed=0):
    random = np.random.default_rng(seed)
    labels = np.arange(rows) % classes
    vectors = random.normal(size=(classes, dimensions))[labels]
    vectors += scatter * random.normal(size=vectors.shape) + offset * random.normal(size=dimensions)
    return vectors, labels


def repeat(vectors, noise, seed=1):
    """Each row 2 to 10 times, shuffled, with noise of that share of its length; and its source."""
    random = np.random.default_rng(seed)
    source = random.permutation(
        np.arange(len(vectors)).repeat(random.integers(2, 11, len(vectors)))
    )
    copies = vectors[source]
    size = np.linalg.norm(copies, axis=-1, keepdims=True) / np.sqrt(copies.shape[-1])
    return copies + noise * size * random.normal(size=copies.shape), source


def same_sets(codes, others):
    return len(set(codes)) == len(set(others)) == len(set(zip(codes, others, strict=True)))


@pytest.mark.parametrize("noise", [0, 1e-6, 0.01])
@pytest.mark.parametrize("offset", [0, 5])
@pytest.mark.parametrize(("rows", "labelled"), [(12, True), (300, False), (3000, True)])
def test_copies_and_near_copies_are_one_draw(noise, offset, rows, labelled):
    vectors, labels = clusters(rows, 5, offset=offset)
    copies, source = repeat(vectors, noise)
    draws = draws_of(copies, labels[source] if labelled else None)
    assert same_sets(draws.codes, source)
    assert (draws.count, draws.copies) == (rows, len(source) - rows)
    assert sorted(source[draws.distinct]) == list(range(rows))
    assert "repeated_rows" in draws.warnings


def test_rows_with_partitions_are_copies_only_as_a_whole():
    features = np.random.default_rng(0).normal(size=(50, 3, 16))
    features[:, 0] = features[0, 0]
    copies, source = repeat(features, 0.01)
    assert draws_of(features).copies == 0
    assert same_sets(draws_of(copies).codes, source)


def test_the_order_of_the_rows_changes_nothing():
    vectors, labels = clusters(200, 5)
    copies, source = repeat(vectors, 0.02)
    order = np.random.default_rng(2).permutation(len(source))
    draws, shuffled = (
        draws_of(copies[rows], labels[source][rows]) for rows in (slice(None), order)
    )
    assert draws.count < 220
    assert same_sets(draws.codes[order], shuffled.codes)
    assert set(draws.distinct) == set(order[shuffled.distinct])


@pytest.mark.parametrize(
    ("scatter", "offset", "labelled"),
    [(0.1, 0, False), (0.005, 0, True), (0.03, 0, True), (0.7, 1000, False), (0.1, 100, True)],
)
def test_tight_classes_and_a_shared_offset_are_no_copies(scatter, offset, labelled):
    vectors, labels = clusters(1200, 300, scatter, offset)
    draws = draws_of(vectors, labels if labelled else None)
    assert draws.codes.tolist() == list(range(1200))
    assert not draws.warnings


@pytest.mark.parametrize("load", [load_wine, load_iris, load_breast_cancer, load_digits])
@pytest.mark.parametrize("rows", [40, 2000])
def test_tabular_rows_are_copies_only_where_they_are_equal(load, rows):
    table = load().data[:rows]
    assert draws_of(table).count == len(np.unique(table, axis=0))


@pytest.mark.parametrize("noise", [0, 1e-6])
@pytest.mark.parametrize("labels", [None, np.arange(100) % 4])
def test_a_collapsed_batch_has_no_copies(noise, labels):
    vectors = 1 + noise * np.random.default_rng(0).normal(size=(100, 32))
    assert draws_of(vectors, labels).copies == 0


def test_one_row_twice_is_a_copy_and_no_collapse():
    draws = draws_of(np.ones((2, 8)))
    assert (draws.count, draws.faulty.any()) == (1, False)


def test_zeroed_and_stuck_rows_are_faults():
    vectors, labels = clusters(100, 4)
    vectors[:20:4], vectors[20:40] = 0, vectors[20]
    vectors[99] = vectors[95]
    draws = draws_of(vectors, labels)
    assert np.flatnonzero(draws.faulty).tolist() == [*range(0, 20, 4), *range(20, 40)]
    assert (draws.count, draws.copies) == (99, 1)
    assert len(set(draws.same_vector[20:40])) == 1


@pytest.mark.parametrize("size", [1e-30, 1e37])
def test_extreme_lengths_raise_nothing(size):
    vectors = clusters(50, 5)[0] * size
    assert draws_of(np.vstack([vectors, vectors[:3]])).copies == 3


def test_groups_and_copies_join_but_a_groups_rows_are_no_copies():
    vectors, labels = clusters(12, 2)
    vectors[4] = vectors[0]
    draws = draws_of(vectors, labels, groups=np.arange(12) // 3)
    assert same_sets(draws.codes, [0] * 6 + [1] * 3 + [2] * 3)
    assert (draws.count, draws.copies) == (3, 1)


def test_a_copy_without_a_label_repeats_the_one_that_has_it():
    vectors, _ = clusters(4, 2)
    draws = draws_of(vectors[[0, 0, 0, 1, 2, 3]], [None, "a", None, "a", "b", None])
    assert draws.original.tolist() == [1, 1, 1, 3, 4, 5]


def test_near_copies_are_told_from_the_tight_identities_around_them():
    vectors, labels = clusters(1200, 300, scatter=0.15)
    copies, source = repeat(vectors, 0.01)
    assert same_sets(draws_of(copies, labels[source]).codes, source)


def test_near_is_relative_to_each_rows_own_length():
    vectors = clusters(200, 5)[0] * np.random.default_rng(3).lognormal(0, 0.8, (200, 1))
    copies, source = repeat(vectors, 0.01)
    assert same_sets(draws_of(copies).codes, source)
