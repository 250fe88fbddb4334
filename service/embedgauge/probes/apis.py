"""What is said to OpenAI's embeddings API and text-embeddings-inference's /embed, and back."""

from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

from embedgauge.errors import EndpointError
from embedgauge.wire.json_body import from_base64


@dataclass(frozen=True)
class Api:
    # From a batch of texts and the model's name to the request's JSON.
    request: Callable[[list[str], str | None], dict[str, Any]]
    # From the reply's JSON to its vectors, in the order of the texts.
    vectors: Callable[[Any], list[Any]]


def _openai_request(texts: list[str], model: str | None) -> dict[str, Any]:
    return {"model": model, "input": texts, "encoding_format": "base64"}


def _openai_vectors(reply: Any) -> list[Any]:
    """`index`, not position, says which input an item answers."""
    try:
        items = sorted(reply["data"], key=lambda item: item["index"])
        vectors = [item["embedding"] for item in items]
    except (KeyError, TypeError):
        raise EndpointError(
            "the reply is not the OpenAI API's `data` of `index` and `embedding`; check url and api"
        ) from None
    if [item["index"] for item in items] != list(range(len(items))):
        raise EndpointError("the reply's `index` values repeat or skip, so its order is unknown")
    # Some compatible servers ignore encoding_format, and send numbers.
    return [
        from_base64(f"the reply row {row}", vector) if isinstance(vector, str) else vector
        for row, vector in enumerate(vectors)
    ]


def _tei_request(texts: list[str], model: str | None) -> dict[str, Any]:
    return {"inputs": texts}


def _tei_vectors(reply: Any) -> list[Any]:
    if not isinstance(reply, list):
        raise EndpointError("the reply is not /embed's list of vectors; check url and api")
    return reply


APIS = {
    "openai": Api(_openai_request, _openai_vectors),
    "tei": Api(_tei_request, _tei_vectors),
}


def error_message(reply: Any) -> str:
    """What an error reply says. OpenAI nests it; text-embeddings-inference has two flat forms."""
    match reply:
        case {"error": {"message": str(message)}} | {"error": str(message)}:
            return message
        case {"message": str(message)}:
            return message
    return ""


def is_out_of_quota(reply: Any) -> bool:
    """OpenAI answers 429 for an empty account too, which no wait will mend."""
    match reply:
        case {"error": {"type": "insufficient_quota"} | {"code": "insufficient_quota"}}:
            return True
    return False
