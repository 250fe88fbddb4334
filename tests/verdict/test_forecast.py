import itertools

import numpy as np
import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st
from scipy import stats
from sklearn.datasets import load_digits

import embedgauge
from embedgauge.verdict.forecast import forecast
from embedgauge.verdict.sensitivity import ErrorRate
from embedgauge.verdict.strata import Strata
from embedgauge.verdict.triplets import SHORTLIST, Sample, nearest_errors, rank_positives

CPU, NO_CLASSES = torch.device("cpu"), np.arange(0)
HARD_INPUTS = {
    "plain": lambda x, classes: x,
    "offset": lambda x, classes: x + 4096,
    "huge": lambda x, classes: x * 2.0**120,
    "tiny": lambda x, classes: x * 2.0**-140,
    "far apart": lambda x, classes: x + 4096 * (classes % 2)[:, None, None],
}


def lattice(seed, counts, partitions=1, kind="plain"):
    """Small whole numbers, so that distances often tie."""
    classes = np.repeat(np.arange(len(counts)), counts)
    vectors = np.random.default_rng(seed).integers(3, size=(len(classes), partitions, 4))
    return Strata(HARD_INPUTS[kind](vectors, classes).astype(np.float32), np.array(counts))


def by_loops(sample, mix):
    """Each class's triplet and shortlist errors, with negatives weighted to stand for `mix`."""
    rows, partitions, _ = sample.vectors.shape
    x, classes = sample.vectors.reshape(rows * partitions, -1).astype(float), sample.classes
    found = [[] for _ in mix]
    for a, p in itertools.permutations(range(len(x)), 2):
        own = classes[a // partitions]
        if a // partitions != p // partitions and classes[p // partitions] == own:
            distances = ((x - x[a]) ** 2).sum(axis=1)
            weights = ((mix / sample.counts)[classes] * (classes != own)).repeat(partitions)
            ahead = np.average(distances <= distances[p], weights=weights)
            found[own].append([ahead, 1 - np.exp(-SHORTLIST * ahead)])
    return np.array([np.mean(each, axis=0) if each else [np.nan] * 2 for each in found]).T


@settings(derandomize=True, deadline=None, max_examples=40)
@given(
    st.integers(0, 99),
    st.lists(st.integers(1, 6), min_size=1, max_size=4),
    st.integers(1, 3),
    st.sampled_from(list(HARD_INPUTS)),
)
def test_a_batchs_errors_are_exact(seed, counts, partitions, kind):
    sample = lattice(seed, [2, *counts], partitions, kind)
    errors = rank_positives(Sample.of(sample, CPU))
    np.testing.assert_allclose([errors.triplet, errors.shortlist], by_loops(sample, sample.counts))
    np.testing.assert_array_equal(nearest_errors(Sample.of(sample, CPU)), errors.nearest)


@settings(derandomize=True, deadline=None, max_examples=40)
@given(
    st.integers(0, 99),
    st.lists(st.tuples(st.integers(2, 12), st.integers(2, 99)), min_size=2, max_size=4),
    st.sampled_from(list(HARD_INPUTS)),
)
def test_a_small_baseline_is_reweighted_exactly(seed, sizes, kind):
    counts, mix = np.array(sizes).T
    baseline = lattice(seed, counts, kind=kind)
    found = [each.class_errors for each in forecast(Sample.of(baseline, CPU), mix, NO_CLASSES)]
    np.testing.assert_allclose(found, by_loops(baseline, mix), atol=1e-3)


def digits(rows):
    vectors, labels = load_digits(return_X_y=True)
    rows = rows[np.argsort(labels[rows], kind="stable")]
    return Strata(vectors[rows, None].astype(np.float32), np.bincount(labels[rows]))


def test_observed_scores_are_the_engines():
    sample = digits(np.arange(900))
    errors = rank_positives(Sample.of(sample, CPU))
    scores = embedgauge.score(sample.vectors, sample.classes, scores="all", device="cpu").scores
    for name, by_class in (
        ("triplet_accuracy", errors.triplet),
        ("precision_at_1", errors.nearest),
    ):
        assert 1 - np.average(by_class, weights=sample.counts) == pytest.approx(scores[name].value)


@pytest.mark.parametrize("mix", [[3] * 10, [2, 30, 2, 2, 2, 2, 2, 2, 30, 2], [3] * 8 + [60, 3]])
def test_the_forecast_has_the_mean_and_variance_of_repeated_batches(mix):
    population, mix, rng = digits(np.arange(1797)), np.array(mix), np.random.default_rng(0)
    rates = []
    for _ in range(500):
        sizes = zip(population.starts, population.counts, mix, strict=True)
        rows = np.concatenate([start + rng.permutation(size)[:n] for start, size, n in sizes])
        errors = rank_positives(Sample.of(Strata(population.vectors[rows], mix), CPU))
        anchors = mix * (mix > 1)
        rates.append(np.nansum([errors.triplet, errors.shortlist] * anchors, 1) / anchors.sum())
    # Groups are dealt in the rows' order, which a stored baseline has shuffled.
    baseline = digits(rng.permutation(1797))
    for each, seen in zip(
        forecast(Sample.of(baseline, CPU), mix, NO_CLASSES), np.array(rates).T, strict=True
    ):
        spread = np.sqrt(each.rate.batch_dispersion * each.rate.expected)
        assert each.rate.expected == pytest.approx(seen.mean(), abs=0.3 * spread)
        assert 0.9 < spread / seen.std() < 1.6


@pytest.mark.parametrize(("batch", "baseline"), [(5, 3), (12, 10), (40, 60), (130, 300)])
def test_z_is_that_of_the_exact_test_of_two_poisson_counts(batch, baseline):
    rate = ErrorRate(baseline / 3000, batch_dispersion=1 / 1000, baseline_dispersion=1 / 3000)
    exact = stats.norm.ppf(stats.beta.cdf(0.25, batch + 0.5, baseline + 0.5))
    assert rate.z(batch / 1000) == pytest.approx(exact, abs=0.03)


def test_the_band_is_longer_towards_more_errors():
    rate = ErrorRate(0.02, batch_dispersion=0.005, baseline_dispersion=0.001)
    fewest, most = rate.band(0.025)
    assert [rate.z(fewest), rate.z(most)] == pytest.approx([1.96, -1.96], abs=1e-3)
    assert most - 0.02 > 1.3 * (0.02 - fewest)
