"""What FastAPI cannot see of the API, since bodies go undecoded to the workers."""

from importlib.metadata import version
from typing import Any

from fastapi import FastAPI
from fastapi.openapi.utils import get_openapi

from embedgauge import errors
from embedgauge.server.access import role_needed
from embedgauge.server.examples import EXAMPLES
from embedgauge.server.problems import problems
from embedgauge.wire.fields import BATCH_FIELDS, COMPARE_FIELDS
from embedgauge.wire.json_body import JSON_TYPE
from embedgauge.wire.npz import NPZ_TYPE
from embedgauge.wire.options import CompareOptions, Options, OptionSet
from embedgauge.wire.reply import Problem

Schema = dict[str, Any]

BATCH_ERRORS = problems(
    errors.UndecodableError,
    errors.UploadTimeoutError,
    errors.TooLargeError,
    errors.UnsupportedMediaTypeError,
    errors.InvalidInputError,
    errors.InvalidOptionError,
    errors.NonFiniteError,
    errors.QueueFullError,
    errors.EmbedgaugeError,
    errors.ConfigError,
    errors.NoWorkerError,
    errors.WorkerLostError,
    errors.ShuttingDownError,
    errors.DeviceError,
    errors.StorageError,
    errors.DeadlineError,
)
DELETE_ERRORS = problems(
    errors.UndecodableError, errors.NotFoundError, errors.InvalidOptionError, errors.StorageError
)

_DESCRIPTION = """\
Tells you whether a deployed encoder got worse.

An option may be a JSON key or a query parameter; where it is both, they must agree. A body may be
sent with `Content-Encoding: gzip`. Every reply carries an `X-Request-ID`, the request's own if it
had one. Every error is an RFC 9457 problem with a stable `code`; an unknown path gives `not_found`
and an unknown method `method_not_allowed`.
"""


def _list_of(item: Schema) -> Schema:
    return {"type": "array", "minItems": 1, "items": item}


def _field(description: str, *shapes: Schema) -> Schema:
    return {"description": description, "anyOf": [*shapes, {"type": "null"}]}


def _reference(name: str) -> Schema:
    return {"$ref": f"#/components/schemas/{name}"}


_VECTOR = {
    "description": "Finite numbers, or one base64 string of little-endian float32",
    "anyOf": [_list_of({"type": "number"}), {"type": "string", "contentEncoding": "base64"}],
}
_EMBEDDINGS = _list_of(_reference("Vector"))
_FEATURES = _list_of(_EMBEDDINGS)
_COLUMN = [_list_of({"type": kind}) for kind in ("integer", "string", "boolean")]
_DATA = {
    "embeddings": _field("One vector for each row, all of one length", _EMBEDDINGS),
    "features": _field("The same number of partition vectors for each row", _FEATURES),
    "model": _field("One of GET /models, to make the vectors from `inputs`", {"type": "string"}),
    "inputs": _field(
        "Texts, or rows with named columns",
        _list_of({"type": "string"}),
        _list_of({"type": "object"}),
    ),
    "labels": _field("One for each row; only equality matters", *_COLUMN),
    "ids": _field("One for each row, named back in replies; by default its position", *_COLUMN),
    "candidate": {
        "description": "The same rows from the other encoder",
        "anyOf": [_EMBEDDINGS, _FEATURES],
    },
    "candidate_labels": _field("Must agree with `labels`", *_COLUMN),
    "candidate_ids": _field("Matches the candidate's rows to `ids`, in any order", *_COLUMN),
}
_IDEMPOTENCY_KEY = {
    "name": "Idempotency-Key",
    "in": "header",
    "description": "New for each batch and the same on its retries, so that it is counted once",
    "schema": {"type": "string"},
}


def batch_operation(kind: str) -> Schema:
    """The query and the two types of body of a route that takes a batch."""
    comparing = kind == "compare"
    parameters = query_parameters(CompareOptions if comparing else Options)
    content = {
        JSON_TYPE: {
            "schema": _reference("CompareRequest" if comparing else "BatchRequest"),
            "examples": {name: {"value": body} for name, body in EXAMPLES[kind].items()},
        },
        NPZ_TYPE: {"schema": {"type": "string", "format": "binary"}},
    }
    return {
        "parameters": [*parameters, _IDEMPOTENCY_KEY] if kind == "score" else parameters,
        "requestBody": {
            "required": True,
            "description": "JSON, or what `numpy.savez` writes, with arrays named as the JSON's "
            "fields and never pickled. Give one of `embeddings`, `features` and `inputs`.",
            "content": content,
        },
    }


def query_parameters(options: type[OptionSet]) -> list[Schema]:
    whole = options.model_json_schema()
    parameters = []
    for name, schema in whole["properties"].items():
        # /docs would send a default, and it would clash with another value in the body.
        description, default = schema.pop("description"), schema.pop("default", None)
        if default not in (None, ""):
            description += f" (default: {str(default).lower()})"
        parameter = {
            "name": name,
            "in": "query",
            "required": name in whole.get("required", ()),
            "description": description,
            "schema": _without_null(schema),
        }
        if name == "scores":
            names = next(shape for shape in schema["anyOf"] if "items" in shape)["items"]["enum"]
            parameter |= {"explode": False, "schema": _list_of({"enum": ["all", *names]})}
        parameters.append(parameter)
    return parameters


def describe(app: FastAPI) -> Schema:
    """The whole OpenAPI document, whatever the settings."""
    document = get_openapi(
        title="embedgauge",
        version=version("embedgauge"),
        description=_DESCRIPTION,
        routes=app.routes,
    )
    document["components"]["schemas"] |= {
        "BatchRequest": _body(Options, BATCH_FIELDS),
        "CompareRequest": _body(CompareOptions, COMPARE_FIELDS) | {"required": ["candidate"]},
        "Problem": Problem.model_json_schema(mode="serialization"),
        "Vector": _VECTOR,
    }
    document["components"]["securitySchemes"] = {"token": {"type": "http", "scheme": "bearer"}}
    for path, operations in document["paths"].items():
        for method, operation in operations.items():
            _add_access(operation, role_needed(method.upper(), path, guard_metrics=True))
    return document


def _add_access(operation: Schema, role: str) -> None:
    if role != "anyone":
        # The empty alternative: a service without tokens asks for none.
        operation["security"] = [{"token": []}, {}]
        refusals = [errors.ForbiddenError] if role == "admin" else []
        responses = operation["responses"] | problems(errors.UnauthorizedError, *refusals)
        operation["responses"] = dict(sorted(responses.items()))


def _body(options: type[OptionSet], fields: tuple[str, ...]) -> Schema:
    sources = (["embeddings"], ["features"], ["model", "inputs"])
    return {
        "type": "object",
        "properties": {name: _DATA[name] for name in fields}
        | options.model_json_schema()["properties"],
        "additionalProperties": False,
        "anyOf": [{"required": names} for names in sources],
    }


def _without_null(schema: Schema) -> Schema:
    """A query cannot say null."""
    shapes = [shape for shape in schema.get("anyOf", [schema]) if shape != {"type": "null"}]
    return shapes[0] if len(shapes) == 1 else {"anyOf": shapes}
