"""A baseline as it is stored. Every later release must be able to read what this one writes.

Four bytes, little-endian, give the length of a JSON header. The vectors follow it as
little-endian float32, class by class, and are read in place.
"""

import json
from dataclasses import asdict, dataclass

import numpy as np

from embedgauge.errors import StorageError
from embedgauge.verdict.movement import Extent
from embedgauge.verdict.strata import Strata

_FORMAT = 1
_PREFIX_BYTES = 4
_ALIGNMENT = 64


@dataclass(frozen=True, eq=False)
class Baseline:
    """A sample of the rows given, in random order within each class."""

    sample: Strata
    # Each class's label as text. Without labels, the sample is one class.
    names: list[str] | None
    normalize: bool
    extent: Extent

    def encode(self) -> bytes:
        header = {
            "format": _FORMAT,
            "shape": self.sample.vectors.shape,
            "counts": self.sample.counts.tolist(),
            "names": self.names,
            "normalize": self.normalize,
            "extent": asdict(self.extent),
        }
        text = json.dumps(header, separators=(",", ":"), ensure_ascii=False).encode()
        text += b" " * (-(_PREFIX_BYTES + len(text)) % _ALIGNMENT)
        vectors = self.sample.vectors.astype("<f4", copy=False)
        return b"".join([len(text).to_bytes(_PREFIX_BYTES, "little"), text, vectors.data])

    @classmethod
    def decode(cls, payload: bytes) -> "Baseline":
        start = _PREFIX_BYTES + int.from_bytes(payload[:_PREFIX_BYTES], "little")
        try:
            header = json.loads(payload[_PREFIX_BYTES:start])
            if header["format"] > _FORMAT:
                raise StorageError(
                    "a newer release stored this baseline; upgrade embedgauge, or set it again"
                )
            vectors = np.frombuffer(payload, "<f4", offset=start).reshape(header["shape"])
            sample = Strata(vectors, np.array(header["counts"], np.int64))
            return cls(sample, header["names"], header["normalize"], Extent(**header["extent"]))
        except (KeyError, TypeError, ValueError) as error:
            raise StorageError("the stored baseline is damaged; set it again") from error
