"""The fields of a body that hold data, as opposed to options."""

import math
from collections.abc import Sequence

from embedgauge.batch.limits import Limits
from embedgauge.batch.vectors import check_shape
from embedgauge.errors import TooLargeError, quote

# With the axes that each must have; a candidate may be shaped like either.
VECTOR_FIELDS = {"embeddings": 2, "features": 3, "candidate": None}

BATCH_FIELDS = ("embeddings", "features", "model", "inputs", "labels", "ids")
COMPARE_FIELDS = (*BATCH_FIELDS, "candidate", "candidate_labels", "candidate_ids")


def check_field_shape(name: str, shape: Sequence[int], limits: Limits) -> None:
    """Refuses a field by its shape alone, before it is inflated or converted."""
    if name in VECTOR_FIELDS:
        check_shape(name, shape, VECTOR_FIELDS[name], limits)
    elif (entries := math.prod(size or 1 for size in shape)) > limits.max_vectors:
        raise TooLargeError(
            f"{quote(name)} has {entries:,} entries and a batch's limit is "
            f"{limits.max_vectors:,} rows; give one for each row"
        )
