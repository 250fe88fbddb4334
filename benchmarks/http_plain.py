"""The service that one would write in an afternoon: pydantic lists and pytorch-metric-learning."""

from fastapi import FastAPI
from pydantic import BaseModel

from benchmarks.engine import peer_losses

app = FastAPI()


class Batch(BaseModel):
    embeddings: list[list[float]]
    labels: list[int]


@app.post("/score")
def score(batch: Batch) -> dict[str, float]:
    triplet, contrastive = peer_losses(batch.embeddings, batch.labels)
    return {"triplet": triplet, "contrastive": contrastive}
