"""The one flat set of options: JSON keys, query parameters, Python keywords and flags alike."""

from collections.abc import Mapping
from dataclasses import fields
from typing import Annotated, Any, Literal, Self

from pydantic import AfterValidator, BaseModel, BeforeValidator, ConfigDict, Field, ValidationError

from embedgauge.errors import InvalidOptionError, unknown_name
from embedgauge.scores.table import (
    DEFAULT_PARAMS,
    SCORES,
    MarginType,
    Params,
    Similarity,
    default_panel,
)


def _printable(name: str) -> str:
    if not name.isprintable():
        raise ValueError("must be printable text")
    return name


def _known_score(name: str) -> str:
    if name not in SCORES:
        raise ValueError(unknown_name("score", name, SCORES))
    return name


def _score_names(value: Any) -> Any:
    """Names in the catalog's order, so that two spellings of one request agree."""
    if value is None:
        return None
    names = value.split(",") if isinstance(value, str) else value
    if not isinstance(names, list | tuple) or not all(isinstance(name, str) for name in names):
        raise ValueError("must be a list of score names, or 'all'")
    asked = {name.strip() for name in names} - {""}
    for name in sorted(asked - {"all"}):
        _known_score(name)
    if not asked:
        raise ValueError("must name at least one score")
    return "all" if "all" in asked else tuple(name for name in SCORES if name in asked)


def _whole(value: Any) -> Any:
    return int(value) if isinstance(value, float) and value.is_integer() else value


Name = Annotated[str, Field(max_length=128), AfterValidator(_printable)]
ScoreName = Annotated[
    str, Field(json_schema_extra={"enum": [*SCORES]}), AfterValidator(_known_score)
]
Temperature = Annotated[float, Field(ge=1e-6, le=1e6)]


class OptionSet(BaseModel):
    model_config = ConfigDict(frozen=True, extra="forbid", allow_inf_nan=False)

    @classmethod
    def parse(cls, typed: Mapping[str, Any], text: Mapping[str, str] | None = None) -> Self:
        """Joins typed values (a JSON body, keywords) with textual ones (a query, flags)."""
        plain = {
            name: value.item() if getattr(value, "ndim", None) == 0 else value
            for name, value in typed.items()
        }
        from_typed = cls._check(plain, strict=True)
        if not text:
            return from_typed
        from_text = cls._check(text, strict=False)
        for name in typed.keys() & text.keys():
            if getattr(from_typed, name) != getattr(from_text, name):
                raise InvalidOptionError(f"{name} differs between the body and the query; give one")
        return from_typed.model_copy(update={name: getattr(from_text, name) for name in text})

    @classmethod
    def _check(cls, values: Mapping[str, Any], *, strict: bool) -> Self:
        for name in values:
            if name not in cls.model_fields:
                raise InvalidOptionError(unknown_name("option", name, cls.model_fields))
        try:
            return cls.model_validate(dict(values), strict=strict)
        except ValidationError as error:
            first = error.errors(include_input=False)[0]
            reason = first["msg"].removeprefix("Value error, ").removeprefix("Input ")
            raise InvalidOptionError(f"{first['loc'][0]}: {reason}") from None


class Options(OptionSet):
    """How to score a batch, and whose scores they are."""

    encoder: Name = Field("default", min_length=1, description="The encoder that made the vectors")
    version: Name = Field("", description="That encoder's version")
    dataset: Name = Field("default", min_length=1, description="Where the rows came from")
    scores: Annotated[
        Literal["all"] | tuple[ScoreName, ...] | None, BeforeValidator(_score_names)
    ] = Field(None, description="Score names, or 'all'; leave out for the default panel")
    normalize: bool = Field(
        DEFAULT_PARAMS.normalize, description="Scale each vector to unit length first"
    )
    k: Annotated[int, Field(ge=1), BeforeValidator(_whole)] = Field(
        DEFAULT_PARAMS.k, description="Triplets for each anchor, hardest first"
    )
    margin: float = Field(
        DEFAULT_PARAMS.margin, ge=-1e6, le=1e6, description="The triplet losses' margin"
    )
    margin_type: MarginType = Field(
        DEFAULT_PARAMS.margin_type, description="soft is ln(1 + exp(x)); hard is max(0, x)"
    )
    temperature: Temperature = Field(
        DEFAULT_PARAMS.temperature, description="Divides the similarities of the VPCL losses"
    )
    base_temperature: Temperature = Field(
        DEFAULT_PARAMS.base_temperature,
        description="The VPCL losses are scaled by temperature / base_temperature",
    )
    similarity: Similarity = Field(
        DEFAULT_PARAMS.similarity, description="The similarity of the VPCL losses"
    )
    eps: float = Field(
        DEFAULT_PARAMS.eps, ge=0, le=1e6, description="Added inside the VPCL losses' logarithm"
    )
    explain: bool = Field(False, description="Add the per-class table and the hardest rows")
    record: bool = Field(True, description="false leaves the score metrics untouched")

    @property
    def params(self) -> Params:
        return Params(**{field.name: getattr(self, field.name) for field in fields(Params)})

    def score_names(self, *, labelled: bool, partitions: int) -> tuple[str, ...]:
        if self.scores is None:
            return default_panel(labelled=labelled, partitions=partitions)
        return tuple(SCORES) if self.scores == "all" else self.scores


class CompareOptions(Options):
    """How to gate a candidate encoder against the current one."""

    gate_score: ScoreName = Field("map_at_r", description="The score that decides the outcome")
    tolerance: float = Field(0.01, ge=0, description="The largest drop that still passes")
    confidence: float = Field(0.95, ge=0.5, lt=1, description="The level of the intervals")
    require_compatible: bool = Field(
        False, description="Also fail unless the candidate's queries work on the current vectors"
    )
