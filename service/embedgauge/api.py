"""Scoring in this process, with the code that the service's workers run. Keeps no state."""

from typing import Any

from embedgauge.batch import choose_vectors, make_batch
from embedgauge.compare.gate import compare_batches
from embedgauge.engine.compute import Compute
from embedgauge.engine.devices import resolve_devices
from embedgauge.jobs.context import JobContext
from embedgauge.jobs.scoring import score_batch
from embedgauge.wire.comparison import Comparison
from embedgauge.wire.options import CompareOptions, Options
from embedgauge.wire.result import ScoreResult


def score(
    vectors: Any = None,
    labels: Any = None,
    *,
    embeddings: Any = None,
    features: Any = None,
    ids: Any = None,
    device: str = "auto",
    **options: Any,
) -> ScoreResult:
    """Scores (N, D) embeddings or (B, K, D) features, given as arrays, tensors or lists.

    The options are those of POST /score, such as `scores="all"`, `k=5` or `explain=True`.
    `device` is `cpu`, `cuda`, `cuda:1`, or `auto` for the first GPU if there is one.
    """
    checked = Options.parse(options)
    field, given = choose_vectors(vectors=vectors, embeddings=embeddings, features=features)
    return score_batch(make_batch(given, labels, ids, field=field), checked, _bench(device))


def compare(
    current: Any,
    candidate: Any,
    labels: Any = None,
    *,
    ids: Any = None,
    candidate_ids: Any = None,
    candidate_labels: Any = None,
    device: str = "auto",
    **options: Any,
) -> Comparison:
    """Gates a candidate encoder's vectors against the current one's, for the same rows.

    Rows are matched by id where both sides have ids, and else by position. The options are those
    of POST /compare, such as `gate_score="precision_at_1"` or `tolerance=0.02`.
    """
    checked = CompareOptions.parse(options)
    return compare_batches(
        make_batch(current, labels, ids, field="current"),
        make_batch(candidate, candidate_labels, candidate_ids, field="candidate"),
        checked,
        _bench(device).compute,
    )


def _bench(device: object) -> JobContext:
    return JobContext(Compute(resolve_devices(str(device))[0]))
