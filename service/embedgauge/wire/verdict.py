"""Whether a batch is worse than its baseline."""

from typing import Literal

from pydantic import Field

from embedgauge.batch.labels import Label
from embedgauge.wire.reply import BatchShape, Notice, Reply, optional

Status = Literal["ok", "degraded", "inconclusive"]


class Evidence(Reply):
    score: str
    observed: float
    expected: float = Field(description="For a batch of this size and class mix")
    low: float = Field(description="The lower edge of the expected band")
    high: float = Field(description="The upper edge of the expected band")
    z: float = Field(description="Standard errors from the expected value; negative is worse")


class FallenClass(Reply):
    """A class that scored below what was expected of it."""

    label: Label
    rows: int
    observed: float
    expected: float


class Verdict(Reply):
    status: Status
    moved: bool = Field(description="The vectors left the baseline's space: rebuild its indexes")
    collapsed: bool = Field(False, description="The vectors have shrunk to nearly one point")
    summary: str
    reason: str | None = optional("Why the verdict is inconclusive")
    judged_rows: int | None = optional(
        "The rows behind the evidence: those of known classes, or a sample of a large batch"
    )
    evidence: list[Evidence] = Field([], description="triplet_accuracy comes first")
    fallen_classes: list[FallenClass] = Field([], description="The clearest falls first")


class BaselineInfo(Reply):
    encoder: str
    dataset: str
    version: str
    batch: BatchShape
    created: float = Field(description="Seconds since the Unix epoch")
    kept_rows: int | None = optional("The size of the stored sample")
    normalize: bool = Field(False, description="Verdicts scale every vector to unit length first")
    warnings: list[Notice] = Field([], description="What this baseline cannot judge")
