"""Seeded batches for the benchmarks."""

import numpy as np

THREE_LOSSES = ("batch_hard_triplet_loss", "negative_only_triplet_loss", "supervised_vpcl_loss")


def unit_vectors(rows: int, classes: int = 64, dimensions: int = 384):
    """Overlapping classes in shuffled rows, made without a temporary of the batch's size."""
    random = np.random.default_rng(0)
    labels = random.permutation(rows) % classes
    centres = 0.4 * random.standard_normal((classes, dimensions), np.float32)
    vectors = random.standard_normal((rows, dimensions), np.float32)
    for start in range(0, rows, 1024):
        chunk = vectors[start : start + 1024]
        chunk += centres[labels[start : start + 1024]]
        chunk /= np.linalg.norm(chunk, axis=1, keepdims=True)
    return vectors, labels
