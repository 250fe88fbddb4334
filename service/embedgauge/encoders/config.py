"""Strict TOML: every fault is reported with its file and key."""

import tomllib
from pathlib import Path
from typing import Any, TypeVar

from pydantic import BaseModel, ConfigDict, ValidationError

from embedgauge.errors import ConfigError, unknown_name


class Table(BaseModel):
    model_config = ConfigDict(frozen=True, extra="forbid", strict=True, allow_inf_nan=False)


T = TypeVar("T", bound=Table)


def read_toml(path: Path) -> dict[str, Any]:
    try:
        return tomllib.loads(path.read_text(encoding="utf-8-sig"))
    except OSError as error:
        raise ConfigError(f"{path}: {error.strerror}") from None
    except ValueError as error:
        raise ConfigError(f"{path}: not UTF-8 TOML: {error}") from None


def check_table(kind: type[T], values: dict[str, Any], place: str | Path) -> T:
    """`place` starts any error, which never shows a value: it could be a misplaced secret."""
    for key in values:
        if key not in kind.model_fields:
            raise ConfigError(f"{place}: {unknown_name('key', key, kind.model_fields)}")
    try:
        return kind.model_validate(values)
    except ValidationError as error:
        first = error.errors(include_input=False)[0]
        reason = first["msg"].removeprefix("Value error, ").removeprefix("Input ")
        reason = "is required" if first["type"] == "missing" else reason
        raise ConfigError(": ".join(map(str, [place, *first["loc"][:1], reason]))) from None
