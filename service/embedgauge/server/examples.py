"""Request bodies that work in /docs. None holds an option, which a field there could contradict."""

import base64
import struct
from typing import Any

_LABELS = ["refund", "refund", "refund", "delivery", "delivery", "delivery"]
_VECTORS = [[0.9, 0.1], [0.8, 0.3], [1.0, 0.0], [0.1, 0.9], [0.0, 1.0], [0.3, 0.8]]
_BATCH = {"embeddings": _VECTORS, "labels": _LABELS}

_SCORE = {
    "Labelled embeddings": _BATCH,
    "Two partitions for each row": {
        "features": [[[x, y], [x + 0.125, y]] for x, y in _VECTORS],
        "labels": _LABELS,
    },
    "Base64 vectors without labels": {
        "embeddings": [base64.b64encode(struct.pack("<2f", *row)).decode() for row in _VECTORS],
    },
}

# Baselines and comparisons need more rows than six to say anything.
_ROWS = range(72)
_LARGER = {
    "embeddings": [[row % 4 * 8 + row % 5, row % 7] for row in _ROWS],
    "labels": [row % 4 for row in _ROWS],
}
_SWAPPED = [[row % 7, row % 4 * 8 + row % 5] for row in _ROWS]
_SEARCH = {
    "queries": [[1.0, 0.2], [0.4, 0.9]],
    "corpus": _VECTORS,
    "qrels": {"0": {"0": 2, "2": 1}, "1": {"3": 1}},
}

EXAMPLES: dict[str, dict[str, Any]] = {
    "score": _SCORE | {"The example baseline's rows, for a verdict": _LARGER, "A search": _SEARCH},
    "observe": {"One row": {"encoder": "example", "embeddings": _VECTORS[:1], "ids": ["t-17"]}},
    "label": {"Its label": {"encoder": "example", "ids": ["t-17"], "labels": _LABELS[:1]}},
    "baseline": {"Four classes": _LARGER},
    "compare": {"As good, but in another space": _LARGER | {"candidate": _SWAPPED}},
}
