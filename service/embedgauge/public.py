"""Every name that `embedgauge` itself offers. None of them imports torch until it is used."""

from embedgauge.api import Baseline, compare, score
from embedgauge.client import AsyncClient, Client, Recorder
from embedgauge.errors import EmbedgaugeError
from embedgauge.wire.comparison import (
    Comparison,
    Compatibility,
    Gate,
    ScoreChange,
    WorseClass,
    WorseRow,
)
from embedgauge.wire.explanation import (
    ClassReport,
    ConflictingDuplicates,
    Explanation,
    HardRow,
    PartitionReport,
    QueryReport,
    RankedDocument,
)
from embedgauge.wire.models import BrokenModel, ModelInfo, ModelList, Provenance
from embedgauge.wire.probes import ProbeInfo, ProbeList, ProbeRun
from embedgauge.wire.reply import BatchShape, Notice, Problem
from embedgauge.wire.result import ScoreResult, ScoreValue
from embedgauge.wire.runs import Run, RunInfo, RunList
from embedgauge.wire.service import (
    Accepted,
    BaselineList,
    Health,
    Matched,
    SeriesInfo,
    SeriesList,
    Traffic,
)
from embedgauge.wire.verdict import BaselineInfo, Drift, Evidence, FallenClass, FarRow, Verdict

__all__ = [
    "Accepted",
    "AsyncClient",
    "Baseline",
    "BaselineInfo",
    "BaselineList",
    "BatchShape",
    "BrokenModel",
    "ClassReport",
    "Client",
    "Comparison",
    "Compatibility",
    "ConflictingDuplicates",
    "Drift",
    "EmbedgaugeError",
    "Evidence",
    "Explanation",
    "FallenClass",
    "FarRow",
    "Gate",
    "HardRow",
    "Health",
    "Matched",
    "ModelInfo",
    "ModelList",
    "Notice",
    "PartitionReport",
    "ProbeInfo",
    "ProbeList",
    "ProbeRun",
    "Problem",
    "Provenance",
    "QueryReport",
    "RankedDocument",
    "Recorder",
    "Run",
    "RunInfo",
    "RunList",
    "ScoreChange",
    "ScoreResult",
    "ScoreValue",
    "SeriesInfo",
    "SeriesList",
    "Traffic",
    "Verdict",
    "WorseClass",
    "WorseRow",
    "compare",
    "score",
]
