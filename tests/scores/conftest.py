import pytest
import torch

from embedgauge.engine import backends, precision, space, sweep
from embedgauge.engine.tiles import TileShape

NEEDS_CUDA = [
    pytest.mark.gpu,
    pytest.mark.skipif(not torch.cuda.is_available(), reason="needs a CUDA device"),
]


@pytest.fixture(params=["compiled", "torch", pytest.param("cuda", marks=NEEDS_CUDA)])
def device(request, monkeypatch):
    """The CPU with its compiled kernels, the CPU on the path that a GPU takes, and a GPU."""
    if request.param == "torch":
        monkeypatch.setattr(backends, "BACKENDS", (backends.Backend(),))
    return "cuda:0" if request.param == "cuda" else "cpu"


@pytest.fixture
def shrink(monkeypatch):
    """Makes a small batch take a large one's path: float32 first, many tiles, several threads."""

    def to(rows, columns, held_whole=True):
        monkeypatch.setattr(TileShape, "for_device", lambda *_, **__: TileShape(rows, columns))
        monkeypatch.setattr(precision, "SMALL_BATCH", 0)
        monkeypatch.setattr(sweep, "_PAIRS_WORTH_A_THREAD", 64)
        if not held_whole:
            monkeypatch.setattr(space, "LARGEST_COPY_BYTES", 0)

    return to
