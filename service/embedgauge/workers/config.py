"""What a pool is built from."""

from dataclasses import dataclass
from pathlib import Path

from embedgauge import __version__
from embedgauge.batch.limits import DEFAULT_LIMITS, Limits
from embedgauge.verdict.sensitivity import DEFAULT_SENSITIVITY, Sensitivity


@dataclass(frozen=True)
class PoolConfig:
    devices: str = "auto"
    workers: int | None = None
    ray: str | None = None
    split_vectors: int | None = None
    worker_timeout: float = 30.0
    limits: Limits = DEFAULT_LIMITS
    sensitivity: Sensitivity = DEFAULT_SENSITIVITY
    models: Path | None = None


@dataclass(frozen=True)
class Setup:
    """What one worker is told as it starts."""

    config: PoolConfig
    device: str
    threads: int
    # The front's. A worker from another release may not score alike.
    version: str = __version__

    @property
    def environment(self) -> dict[str, str]:
        """Maths libraries size their thread pools as they load, so this comes before imports."""
        names = ("OMP_NUM_THREADS", "MKL_NUM_THREADS", "OPENBLAS_NUM_THREADS", "RAYON_NUM_THREADS")
        return dict.fromkeys(names, str(self.threads))
