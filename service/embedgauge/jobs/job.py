"""A request on its way to a worker, and what comes back. The HTTP front imports no torch."""

from collections.abc import Mapping
from dataclasses import dataclass
from typing import Literal

import numpy as np
from numpy.typing import NDArray

from embedgauge.wire.options import Options
from embedgauge.wire.reply import Reply


@dataclass(frozen=True, eq=False)
class Job:
    """The body is still undecoded: that is the worker's work, not the event loop's."""

    kind: Literal["score", "baseline", "compare", "embed"]
    media_type: str
    body: bytes | bytearray
    query: Mapping[str, str]
    gzipped: bool = False


@dataclass(frozen=True, eq=False)
class Outcome:
    reply: Reply
    options: Options
    # For the front to store, after a baseline job.
    baseline_payload: bytes | None = None
    # What the model made, after an embed job.
    vectors: NDArray[np.float32] | None = None
