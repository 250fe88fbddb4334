"""Two batches, lined up so that row i is the same input in both."""

from dataclasses import dataclass

import numpy as np
from numpy.typing import NDArray

from embedgauge.batch import Batch
from embedgauge.batch.labels import Label, Labels, as_text
from embedgauge.errors import InvalidInputError, quote
from embedgauge.wire.reply import Notice

# Relative to a typical distance: more than float16's rounding, far less than int8's.
_ROUNDING = 2e-3
_VALUES_AT_ONCE = 1 << 20


@dataclass(frozen=True, eq=False)
class Pair:
    """Both batches have the same labels and ids."""

    current: Batch
    candidate: Batch
    notices: tuple[Notice, ...] = ()

    def take(self, rows: NDArray[np.int64]) -> "Pair":
        return Pair(self.current.take(rows), self.candidate.take(rows))

    def same_geometry(self) -> bool:
        """Whether the candidate is the current encoder, but for rounding, rotation or scale."""
        labels = self.current.labels
        order = np.argsort(labels.codes) if labels else np.arange(self.current.rows)
        before, after = _steps(self.current, order), _steps(self.candidate, order)
        return bool(np.allclose(after, before, rtol=_ROUNDING, atol=_ROUNDING))


def pair_rows(current: Batch, candidate: Batch) -> Pair:
    """Matches rows by id where both batches have ids, and else by position."""
    notices: tuple[Notice, ...] = ()
    if current.ids and candidate.ids:
        kept, matches = _match_ids(current.ids, candidate.ids)
        if len(kept) < max(current.rows, candidate.rows):
            notices = (_unmatched(len(kept), current.rows, candidate.rows),)
        current, candidate = _select(current, kept), _select(candidate, matches)
    elif current.rows != candidate.rows:
        raise InvalidInputError(
            f"candidate has {candidate.rows:,} rows but the current encoder has {current.rows:,}; "
            "give the same rows in the same order, or ids for both"
        )
    ids = current.ids or candidate.ids
    labels = _agreed_labels(current.labels, candidate.labels, ids)
    return Pair(Batch(current.vectors, labels, ids), Batch(candidate.vectors, labels, ids), notices)


def _match_ids(ids: list[Label], candidate_ids: list[Label]) -> tuple[list[int], list[int]]:
    """The rows of each batch whose ids are in both, in the current batch's order."""
    names, candidate_names = [*map(as_text, ids)], [*map(as_text, candidate_ids)]
    if names == candidate_names:  # Even repeated ids are unambiguous then.
        return [*range(len(ids))], [*range(len(ids))]
    row_of, match_of = _index("ids", names), _index("candidate_ids", candidate_names)
    shared = [name for name in row_of if name in match_of]
    if not shared:
        raise InvalidInputError(
            f"ids and candidate_ids have nothing in common (they begin {quote(names[0])} and "
            f"{quote(candidate_names[0])}); give the same rows from both encoders"
        )
    return [row_of[name] for name in shared], [match_of[name] for name in shared]


def _index(field: str, names: list[str]) -> dict[str, int]:
    row_of: dict[str, int] = {}
    for row, name in enumerate(names):
        if row_of.setdefault(name, row) != row:
            raise InvalidInputError(
                f"{field} rows {row_of[name]} and {row} are both {quote(name)}; "
                "rows are matched by id, so give each its own"
            )
    return row_of


def _select(batch: Batch, rows: list[int]) -> Batch:
    return batch if rows == [*range(batch.rows)] else batch.take(np.array(rows))


def _unmatched(shared: int, current: int, candidate: int) -> Notice:
    return Notice(
        code="unmatched_rows",
        message=f"Only the {shared:,} rows whose ids are on both sides were compared; "
        f"{current - shared:,} of the current encoder's and {candidate - shared:,} of the "
        "candidate's were left out.",
    )


def _agreed_labels(
    labels: Labels | None, others: Labels | None, ids: list[Label] | None
) -> Labels | None:
    if labels is None or others is None:
        return labels or others
    code_of = {name: code for code, name in enumerate(labels.names)}
    recoded = np.array([code_of.get(name, -1) for name in others.names])[others.codes]
    wrong = np.flatnonzero(recoded != labels.codes)
    if len(wrong):
        row = int(wrong[0])
        raise InvalidInputError(
            f"labels and candidate_labels disagree on {len(wrong):,} of {len(recoded):,} rows: "
            f"{f'id {quote(ids[row])}' if ids else f'row {row}'} is "
            f"{quote(labels.names[labels.codes[row]])} and "
            f"{quote(others.names[others.codes[row]])}; give the same rows in the same order, "
            "or ids for both"
        )
    return labels


def _steps(batch: Batch, order: NDArray[np.int64]) -> NDArray[np.float64]:
    """The distance from each row to the next in `order`, in units of their mean."""
    rows = batch.vectors.reshape(batch.rows, -1)
    steps = np.empty(batch.rows)
    following = np.roll(order, -1)
    size = max(1, _VALUES_AT_ONCE // rows.shape[1])
    for start in range(0, batch.rows, size):
        block = slice(start, start + size)
        gaps = np.subtract(rows[order[block]], rows[following[block]], dtype=np.float64)
        steps[block] = np.sqrt(np.einsum("ij,ij->i", gaps, gaps))
    return steps / (steps.mean() or 1.0)
