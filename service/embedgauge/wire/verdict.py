"""Whether a batch is worse than its baseline."""

from typing import Literal

from pydantic import Field

from embedgauge.labels import Label
from embedgauge.wire.reply import BatchShape, Reply, optional

Status = Literal["ok", "degraded", "inconclusive"]


class Evidence(Reply):
    score: str
    observed: float
    expected: float = Field(description="For a batch of this size and class mix")
    low: float = Field(description="The lower edge of the expected band")
    high: float = Field(description="The upper edge of the expected band")
    z: float = Field(description="Standard errors from the expected value; negative is worse")


class FallenClass(Reply):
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
    evidence: list[Evidence] = []
    fallen_classes: list[FallenClass] = []


class BaselineInfo(Reply):
    encoder: str
    dataset: str
    version: str
    batch: BatchShape
    created: float = Field(description="Seconds since the Unix epoch")
