"""Against the libraries whose definitions the scores follow, and against what must not matter."""

import numpy as np
import pytest
import torch
from pytorch_metric_learning import distances, losses
from pytorch_metric_learning.utils.accuracy_calculator import AccuracyCalculator
from sklearn.datasets import load_digits
from sklearn.metrics import silhouette_score

import embedgauge
from benchmarks.engine import peer_losses
from benchmarks.standard_errors import spread_over_error


@pytest.fixture(scope="module")
def digits():
    """Jittered, as the peers break ties by row order; the last row is alone in its class."""
    pixels, labels = load_digits(return_X_y=True)
    jitter = np.random.default_rng(0).normal(0, 0.01, (900, 64))
    return (pixels[:900] / 16 + jitter).astype(np.float32), np.append(labels[:899], 10)


def values(*arguments, **options):
    result = embedgauge.score(*arguments, **options)
    return {name: score.value for name, score in result.scores.items()}


def test_ranking_scores_match_pytorch_metric_learning(digits):
    ours = values(*digits, scores="all")
    ours["mean_average_precision_at_r"] = ours["map_at_r"]
    names = ("precision_at_1", "r_precision", "mean_average_precision_at_r", "mean_reciprocal_rank")
    theirs = AccuracyCalculator(include=names).get_accuracy(*digits)
    assert {name: ours[name] for name in names} == pytest.approx(theirs, abs=1e-6)


def test_losses_match_pytorch_metric_learning(digits):
    vectors, labels = (part[:-1] for part in digits)
    triplet, supcon = peer_losses(vectors, labels)
    assert values(vectors, labels)["batch_hard_triplet_loss"] == pytest.approx(triplet, rel=1e-5)
    cosine = values(vectors, labels, similarity="cosine")
    assert cosine["supervised_vpcl_loss"] == pytest.approx(supcon, rel=1e-5)
    dot = losses.SupConLoss(10, distance=distances.DotProductSimilarity(normalize_embeddings=False))
    expected = dot(torch.as_tensor(vectors), torch.as_tensor(labels)).item()
    assert values(vectors, labels)["supervised_vpcl_loss"] == pytest.approx(expected, rel=1e-5)


def test_silhouette_matches_scikit_learn(digits):
    expected = silhouette_score(digits[0].astype(np.float64), digits[1])
    assert values(*digits, scores="silhouette")["silhouette"] == pytest.approx(expected, abs=1e-7)


@pytest.mark.parametrize("scores", [None, "all"])
def test_shuffling_rows_and_renaming_classes_changes_no_bit(digits, scores):
    vectors, labels = digits[0].copy(), digits[1]
    vectors[:100] = vectors[100:200]
    order = np.random.default_rng(1).permutation(len(labels))
    renamed = [f"class {-label}" for label in labels[order]]
    assert values(vectors[order], renamed, scores=scores) == values(vectors, labels, scores=scores)


def test_standard_errors_match_repeated_sampling():
    ratios = spread_over_error(10, 0.6, 96, 2, trials=150)
    assert len(ratios) == 14
    assert ratios == pytest.approx(dict.fromkeys(ratios, 1), abs=0.35)
