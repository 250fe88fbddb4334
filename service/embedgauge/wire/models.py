"""The reply of GET /models, and what a worker says about vectors that it made."""

from typing import Literal

from pydantic import Field

from embedgauge.wire.reply import Notice, Reply, optional


class ModelInfo(Reply):
    name: str = Field(description="What a request gives as `model`")
    kind: Literal["text", "tabular"]
    description: str
    source: str = Field(description="`local`, or the Hugging Face repository and revision")
    max_length: int | None = optional("Text: longer inputs are cut to this many tokens")
    columns: list[str] | None = optional("Tabular: the columns that every row needs")
    partitions: int | None = optional("Tabular: how many vectors each row gives")


class BrokenModel(Reply):
    name: str
    detail: str = Field(description="Names the file and the key at fault")


class ModelList(Reply):
    models: list[ModelInfo]
    broken: list[BrokenModel] = Field(description="Folders whose manifest cannot be used")


class Provenance(Reply):
    """How a model made a set of vectors."""

    provider: str
    truncated: int = Field(0, description="How many inputs were longer than the model reads")


def truncation_notices(truncated: int, rows: int) -> list[Notice]:
    message = f"{truncated:,} of {rows:,} inputs were cut to the model's max_length"
    return [Notice(code="truncated", message=message)] if truncated else []
