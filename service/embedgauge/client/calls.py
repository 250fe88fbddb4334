"""Each route as a description of one request. Both clients send these."""

import sys
from collections.abc import Callable, Mapping
from dataclasses import dataclass, field
from typing import Any, Generic, TypeVar

from embedgauge.batch import Batch, choose_vectors, make_batch
from embedgauge.batch.limits import Limits
from embedgauge.errors import InvalidInputError, NonFiniteError
from embedgauge.wire.comparison import Comparison
from embedgauge.wire.encode import Body, inputs_body, vectors_body
from embedgauge.wire.models import ModelList
from embedgauge.wire.options import CompareOptions, Options
from embedgauge.wire.probes import ProbeInfo, ProbeList
from embedgauge.wire.result import ScoreResult
from embedgauge.wire.service import BaselineList, Health
from embedgauge.wire.verdict import BaselineInfo

T = TypeVar("T")

# The service applies its own, which its operator may have raised.
_NO_LIMITS = Limits(max_vectors=sys.maxsize, max_dimensions=sys.maxsize)
_ONE_NAN = Body("application/json", b'{"embeddings": [[null]]}')


@dataclass(frozen=True)
class Call(Generic[T]):
    method: str
    path: str
    read: Callable[[bytes], T]
    query: Mapping[str, str] = field(default_factory=dict)
    body: Body | None = None
    # For a health check: the answer, at once, when the service is not there or not ready.
    when_down: T | None = None
    # Raised in place of the service's refusal of a stand-in body.
    refusal: NonFiniteError | None = None


def score(
    vectors: Any = None,
    labels: Any = None,
    *,
    embeddings: Any = None,
    features: Any = None,
    ids: Any = None,
    model: str | None = None,
    inputs: Any = None,
    **options: Any,
) -> Call[ScoreResult]:
    """Scores `vectors`, or `inputs` through one of the service's models."""
    given = choose_vectors(vectors=vectors, embeddings=embeddings, features=features, inputs=inputs)
    body, refusal = _batch_body(*given, labels, ids, model)
    query = _query(Options, options)
    return Call("POST", "score", ScoreResult.model_validate_json, query, body, refusal=refusal)


def set_baseline(
    vectors: Any = None,
    labels: Any = None,
    *,
    embeddings: Any = None,
    features: Any = None,
    ids: Any = None,
    model: str | None = None,
    inputs: Any = None,
    **options: Any,
) -> Call[BaselineInfo]:
    """Makes a batch, given as for `score`, the baseline of its encoder and dataset."""
    given = choose_vectors(vectors=vectors, embeddings=embeddings, features=features, inputs=inputs)
    body, refusal = _batch_body(*given, labels, ids, model)
    query = _query(Options, options)
    return Call("PUT", "baselines", BaselineInfo.model_validate_json, query, body, refusal=refusal)


def baselines() -> Call[list[BaselineInfo]]:
    """Every stored baseline."""
    return Call("GET", "baselines", lambda data: BaselineList.model_validate_json(data).baselines)


def delete_baseline(encoder: str = "default", dataset: str = "default") -> Call[None]:
    """Raises NotFoundError where there is none."""
    return Call("DELETE", "baselines", _nothing, {"encoder": encoder, "dataset": dataset})


def compare(
    current: Any,
    candidate: Any,
    labels: Any = None,
    *,
    ids: Any = None,
    candidate_ids: Any = None,
    candidate_labels: Any = None,
    **options: Any,
) -> Call[Comparison]:
    """Gates a candidate encoder's vectors against the current one's, for the same rows."""
    query = _query(CompareOptions, options)
    body = vectors_body(
        _read_batch(current, labels, ids, "current"),
        _read_batch(candidate, candidate_labels, candidate_ids, "candidate"),
    )
    return Call("POST", "compare", Comparison.model_validate_json, query, body)


def models() -> Call[ModelList]:
    """The encoders that the service can run, and those whose manifest is broken."""
    return Call("GET", "models", ModelList.model_validate_json)


def probes() -> Call[list[ProbeInfo]]:
    """Each scheduled probe with its last run."""
    return Call("GET", "probes", lambda data: ProbeList.model_validate_json(data).probes)


def reset_probe(name: str) -> Call[None]:
    """Forgets a probe's reference run, so that its next good run becomes the reference."""
    return Call("DELETE", "probes/reference", _nothing, {"name": name})


def delete_series(
    encoder: str, *, version: str | None = None, dataset: str | None = None
) -> Call[None]:
    """Removes a retired encoder's metrics: all of them, or one version's or dataset's."""
    given = {"encoder": encoder, "version": version, "dataset": dataset}
    query = {name: value for name, value in given.items() if value is not None}
    return Call("DELETE", "series", _nothing, query)


def metrics() -> Call[str]:
    """The metrics in Prometheus's text format."""
    return Call("GET", "metrics", bytes.decode)


def healthy() -> Call[bool]:
    """Whether the service answers. Never retried."""
    return Call("GET", "healthz", _is_ok, when_down=False)


def ready() -> Call[bool]:
    """Whether the service has a warm worker. Never retried."""
    return Call("GET", "readyz", _is_ok, when_down=False)


def _batch_body(
    name: str, source: Any, labels: Any, ids: Any, model: str | None
) -> tuple[Body, NonFiniteError | None]:
    if (model is None) == (name == "inputs"):
        raise InvalidInputError("model and inputs go together, in place of vectors")
    if model is not None:
        return inputs_body(model, source, labels, ids), None
    try:
        return vectors_body(_read_batch(source, labels, ids, name)), None
    except NonFiniteError as error:
        # The service alerts on an encoder that emits NaN, so it must hear of this one.
        return _ONE_NAN, error


def _read_batch(vectors: Any, labels: Any, ids: Any, field: str) -> Batch:
    if not isinstance(vectors, Batch):
        return make_batch(vectors, labels, ids, field=field, limits=_NO_LIMITS)
    if labels is not None or ids is not None:
        raise InvalidInputError(f"{field} is a Batch, which holds its own labels and ids")
    return vectors


def _query(kind: type[Options], options: Mapping[str, Any]) -> dict[str, str]:
    checked = kind.parse(options).model_dump(exclude_unset=True, exclude_none=True)
    return {name: _as_text(value) for name, value in checked.items()}


def _as_text(value: Any) -> str:
    if isinstance(value, tuple):
        return ",".join(value)
    return str(value).lower() if isinstance(value, bool) else str(value)


def _nothing(data: bytes) -> None:
    return None


def _is_ok(data: bytes) -> bool:
    return Health.model_validate_json(data).status == "ok"
