"""Every score by its definition: one anchor at a time, in float64, with no tiles and no tricks."""

import math

import numpy as np

from embedgauge.scores.table import DEFAULT_PARAMS, Params


def unit(x):
    lengths = np.linalg.norm(x, axis=1, keepdims=True)
    return x / np.where(lengths > 0, lengths, 1)


def mean(values):
    return math.fsum(values) / len(values) if len(values) else None


def squared_distances(x, queries=None):
    return np.stack([((x - a) ** 2).sum(axis=1) for a in (x if queries is None else queries)])


def similarities(x, params):
    x = unit(x) if params.similarity == "cosine" else x
    # Taking one vector from all shifts each anchor's logits by a constant, which no loss sees.
    return np.stack([(x - x[0]) @ a for a in x]) / params.temperature


def log_sum_exp(s, eps=0.0):
    return math.log(np.exp(s - s.max()).sum() + eps) + s.max()


def triplet_losses(d, labels, params):
    def h(x):
        return np.logaddexp(0, x) if params.margin_type == "soft" else np.maximum(0, x)

    full, negative_only = [], []
    for a, label in enumerate(labels):
        negatives = np.sort(d[a, labels != label])[: params.k]
        positives = np.sort(d[a, (labels == label) & (np.arange(len(d)) != a)])[::-1]
        padded = np.concatenate([positives, np.zeros(len(negatives))])[: len(negatives)]
        full += list(h(padded - negatives + params.margin))
        negative_only += list(h(params.margin - negatives))
    return {
        "batch_hard_triplet_loss": mean(full),
        "negative_only_triplet_loss": mean(negative_only),
    }


def vpcl(x, labels, params):
    s, terms = similarities(x, params), []
    for a, label in enumerate(labels):
        others = np.arange(len(x)) != a
        if (positives := others & (labels == label)).any():
            terms.append(log_sum_exp(s[a, others], params.eps) - s[a, positives].mean())
    return mean([term * params.temperature / params.base_temperature for term in terms])


def paper_terms(x, labels, params):
    s, terms = similarities(x, params), []
    for a, label in enumerate(labels):
        if (labels != label).any():
            terms += list(log_sum_exp(s[a, labels != label]) - s[a, labels == label])
    return [term * params.temperature / params.base_temperature for term in terms]


def ranking_scores(d, labels, rows, favour=0.0):
    """`favour` shrinks the positives' distances by that share, to bracket rounding."""
    names = "precision_at_1 recall_at_10 r_precision map_at_r mean_reciprocal_rank triplet_accuracy"
    found = {name: [] for name in names.split()}
    for a, label in enumerate(labels):
        positive = (labels == label)[rows != rows[a]]
        distance = d[a, rows != rows[a]] * np.where(positive, 1 - favour, 1)
        if positive.all() or not positive.any():
            continue
        hits = positive[np.lexsort((positive, distance))]
        r, ranks = positive.sum(), np.flatnonzero(hits) + 1
        found["precision_at_1"].append(hits[0])
        found["recall_at_10"].append(hits[:10].any())
        found["r_precision"].append(hits[:r].mean())
        found["map_at_r"].append((np.arange(1, r + 1) / ranks)[ranks <= r].sum() / r)
        found["mean_reciprocal_rank"].append(1 / ranks[0])
        found["triplet_accuracy"].append((distance[positive, None] < distance[~positive]).mean())
    return {name: mean(values) for name, values in found.items()}


def silhouette(d, labels, rows):
    if len(set(labels)) in (1, len(set(rows))):
        return None
    terms = []
    for a, label in enumerate(labels):
        peers = (labels == label) & (rows != rows[a])
        within = np.sqrt(d[a, peers]).mean() if peers.any() else None
        between = min(np.sqrt(d[a, labels == other]).mean() for other in set(labels) - {label})
        defined = within is not None and max(within, between) > 0
        terms.append((between - within) / max(within, between) if defined else 0)
    return mean(terms)


def geometry(x):
    singular = np.linalg.svd(x, compute_uv=False)
    shares = singular[singular > 0] / singular.sum() if x.any() else None
    pairs = np.exp(-2 * squared_distances(unit(x)))[np.triu_indices(len(x), 1)]
    return {
        "effective_rank": None if shares is None else math.exp(-(shares * np.log(shares)).sum()),
        "uniformity": math.log(pairs.mean()) if len(pairs) else None,
        "mean_norm": mean(np.linalg.norm(x, axis=1)),
    }


def flatten(batch, params):
    """The vectors, and the label and row of each."""
    x = batch.vectors.reshape(-1, batch.dimensions).astype(np.float64)
    rows = np.arange(batch.rows).repeat(batch.partitions)
    return unit(x) if params.normalize else x, batch.labels.codes[rows], rows


def all_scores(batch, params=DEFAULT_PARAMS, favour=0.0):
    x, labels, rows = flatten(batch, params)
    d = squared_distances(x)
    cosine = vpcl(x, labels, Params(similarity="cosine", temperature=0.07, base_temperature=0.07))
    return {
        **triplet_losses(d, labels, params),
        "supervised_vpcl_loss": vpcl(x, labels, params),
        "supervised_vpcl_paper_loss": mean(paper_terms(x, labels, params)),
        "self_supervised_vpcl_loss": vpcl(x, rows, params),
        "supervised_vpcl_gain": None if cosine is None else math.log(len(x) - 1) - cosine,
        **ranking_scores(d, labels, rows, favour),
        "silhouette": silhouette(d, labels, rows),
        **geometry(x),
    }
