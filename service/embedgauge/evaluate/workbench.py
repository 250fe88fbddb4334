"""What a job may use of the process that it runs in."""

from collections.abc import Callable
from dataclasses import dataclass, field

from embedgauge.batch import Batch
from embedgauge.encoders.repository import ModelRepository
from embedgauge.evaluate.sensitivity import DEFAULT_SENSITIVITY, Sensitivity
from embedgauge.limits import DEFAULT_LIMITS, Limits
from embedgauge.scores import engine
from embedgauge.scores.measurement import Measurement, Request


def _no_baseline(encoder: str, dataset: str) -> bytes | None:
    return None


@dataclass(frozen=True)
class Workbench:
    device: str = "cpu"
    limits: Limits = DEFAULT_LIMITS
    sensitivity: Sensitivity = DEFAULT_SENSITIVITY
    models: ModelRepository = field(default_factory=ModelRepository)
    # The stored payload of an encoder and dataset's baseline.
    find_baseline: Callable[[str, str], bytes | None] = _no_baseline
    # Called with the device. A pool puts one here that spreads large batches over its workers.
    measure: Callable[[Batch, Request, str], Measurement] = engine.measure
    # For other long work to call now and then. A pool raises from it to stop the job.
    progress: Callable[[float], None] | None = None
