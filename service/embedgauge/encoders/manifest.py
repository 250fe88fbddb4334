"""A model's manifest: where its weights are, and how inputs become vectors."""

from collections import Counter
from pathlib import Path
from typing import Annotated, Literal, Self

from pydantic import Field, field_validator, model_validator

from embedgauge.encoders.config import Table, check_table, read_toml
from embedgauge.errors import ConfigError, quote

MANIFEST_NAME = "model.toml"

Text = Annotated[str, Field(min_length=1)]
Pooling = Literal["mean", "cls", "last", "max", "none"]
Role = Literal["query", "document"]


class Prefixes(Table):
    """What an asymmetric model wants before its texts."""

    prefix: str | None = None
    query_prefix: str | None = None
    document_prefix: str | None = None

    def prefix_of(self, role: Role | None) -> str:
        """Labelled rows have no role: without a `prefix` they count as queries."""
        choices = {
            None: (self.prefix, self.query_prefix),
            "query": (self.query_prefix, self.prefix),
            "document": (self.document_prefix, self.prefix),
        }
        return next((prefix for prefix in choices[role] if prefix is not None), "")


class _Common(Table):
    description: str = ""
    repository: str | None = Field(None, pattern=r"^[\w.-]+/[\w.-]+$")
    revision: Text | None = None
    weights: Text = "model.onnx"
    # Where a model past ONNX's 2 GB limit keeps its tensors.
    external_data: Text | None = None
    output: Text | None = None
    normalize: bool = False

    @model_validator(mode="after")
    def _revision_is_stated(self) -> Self:
        if self.repository and not self.revision:
            raise ValueError("revision: is required with repository; give a commit or a tag")
        if self.revision and not self.repository:
            raise ValueError("repository: is required with revision")
        return self

    @property
    def files(self) -> dict[str, str]:
        """From each key that names a file to that file."""
        names = self.model_dump(include={"weights", "external_data", "tokenizer"})
        return {key: name for key, name in names.items() if name}


class TextManifest(_Common, Prefixes):
    kind: Literal["text"]
    tokenizer: Text = "tokenizer.json"
    # No defaults for these two: a wrong guess gives plausible, worse vectors.
    max_length: int = Field(ge=1, le=1 << 17)
    pooling: Pooling


class TabularManifest(_Common):
    kind: Literal["tabular"]
    columns: list[Text] = Field(min_length=1)
    partitions: int = Field(2, ge=1)
    overlap_ratio: float = Field(0.1, ge=0, lt=1)

    @field_validator("columns")
    @classmethod
    def _distinct(cls, columns: list[str]) -> list[str]:
        name, count = Counter(columns).most_common(1)[0]
        if count > 1:
            raise ValueError(f"lists {quote(name)} twice")
        return columns

    @model_validator(mode="after")
    def _enough_columns(self) -> Self:
        if self.partitions > len(self.columns):
            raise ValueError(f"partitions: cannot exceed the {len(self.columns)} columns")
        return self


Manifest = TextManifest | TabularManifest


def read_manifest(path: Path) -> Manifest:
    values = read_toml(path)
    manifest: Manifest
    match values.get("kind"):
        case "text":
            manifest = check_table(TextManifest, values, path)
        case "tabular":
            manifest = check_table(TabularManifest, values, path)
        case _:
            raise ConfigError(f"{path}: kind: should be 'text' or 'tabular'")
    if not manifest.repository:
        for key, name in manifest.files.items():
            if not (path.parent / name).is_file():
                raise ConfigError(f"{path}: {key}: there is no file {quote(name, 200)}")
    return manifest
