"""What a job may use of the process that it runs in."""

from collections.abc import Callable
from dataclasses import dataclass, field

from embedgauge.batch.limits import DEFAULT_LIMITS, Limits
from embedgauge.encoders.repository import ModelRepository
from embedgauge.engine.compute import CPU, Compute
from embedgauge.verdict.baseline import Baseline
from embedgauge.verdict.sensitivity import DEFAULT_SENSITIVITY, Sensitivity


def _no_baseline(encoder: str, dataset: str) -> Baseline | None:
    return None


@dataclass(frozen=True)
class JobContext:
    compute: Compute = CPU
    limits: Limits = DEFAULT_LIMITS
    sensitivity: Sensitivity = DEFAULT_SENSITIVITY
    models: ModelRepository = field(default_factory=ModelRepository)
    find_baseline: Callable[[str, str], Baseline | None] = _no_baseline
