"""A small encoder of support tickets, watched by embedgauge. Run it under uvicorn."""

import os
import zlib
from collections.abc import AsyncIterator
from contextlib import asynccontextmanager

import numpy as np
from fastapi import FastAPI
from numpy.typing import NDArray
from pydantic import BaseModel

import embedgauge

# The bad deploy sets this too low, and so reads little but the greeting.
MAX_WORDS = int(os.getenv("MAX_WORDS", "64"))
WORD_VECTORS = np.random.default_rng(0).standard_normal((4096, 64), np.float32)

recorder = embedgauge.Recorder(
    os.getenv("EMBEDGAUGE_URL", "http://localhost:8000"),
    encoder="tickets",
    version=os.getenv("VERSION", "v1"),
)


class Tickets(BaseModel):
    ids: list[str]
    texts: list[str]


def encode(text: str) -> NDArray[np.float32]:
    rows = [zlib.crc32(word.encode()) % len(WORD_VECTORS) for word in text.split()[:MAX_WORDS]]
    vector = WORD_VECTORS[rows].sum(axis=0)
    return vector / (np.linalg.norm(vector) or 1)


@asynccontextmanager
async def lifespan(_: FastAPI) -> AsyncIterator[None]:
    yield
    recorder.close()


app = FastAPI(lifespan=lifespan)


@app.post("/embed")
def embed(tickets: Tickets) -> list[list[float]]:
    vectors = np.array([encode(text) for text in tickets.texts])
    recorder.observe(vectors, ids=tickets.ids)
    return vectors.tolist()
