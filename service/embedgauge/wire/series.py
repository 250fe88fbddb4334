"""Where each encoder, version and dataset stands."""

from typing import Literal

from pydantic import Field

from embedgauge.wire.reply import Reply

# The gravest first.
SeriesState = Literal[
    "collapsed", "degraded", "moved", "drifted", "no_baseline", "inconclusive", "unlabelled", "ok"
]


class SeriesInfo(Reply):
    encoder: str
    version: str
    dataset: str
    state: SeriesState = Field(
        description="The gravest that holds. degraded includes a raised alarm, and unlabelled "
        "means that no labelled batch has been judged against this baseline"
    )
    since: float = Field(description="When it entered that state, in seconds since the Unix epoch")
    alarm: bool | None
    drifted: bool | None
    moved: bool | None
    has_baseline: bool = Field(description="Or, for a probe, a reference run")
    last_scored: float
    batches: int
    rows: int = Field(description="In the last batch")


class SeriesList(Reply):
    series: list[SeriesInfo] = Field(description="The gravest first")
