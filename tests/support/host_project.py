"""A project that uses sentence-transformers and embedgauge in one process.

It exports e5-small-v2 with a Dense layer, and prints how far the shipped manifest's vectors lie
from those of sentence-transformers: with that layer, and pooled from the tokens.
"""

import json
import sys
import tomllib
from pathlib import Path

import numpy as np
import torch
from huggingface_hub import hf_hub_download
from sentence_transformers import SentenceTransformer
from sentence_transformers.sentence_transformer.modules import Dense

import embedgauge
from embedgauge.encoders.repository import ModelRepository
from tests.support.models import MODELS, SENTENCES, read_rows, toml

OUTPUTS = ["token_embeddings", "sentence_embedding"]


class Exported(torch.nn.Module):
    def __init__(self, model):
        super().__init__()
        self.model = model

    def forward(self, input_ids, attention_mask):
        made = self.model({"input_ids": input_ids, "attention_mask": attention_mask})
        return [made[name] for name in OUTPUTS]


def export(model, path):
    ids, names = torch.ones(2, 5, dtype=torch.long), ["input_ids", "attention_mask"]
    torch.onnx.export(
        Exported(model).eval(),
        (ids, ids.tril(3)),
        path,
        input_names=names,
        output_names=OUTPUTS,
        dynamic_axes={name: {0: "rows", 1: "tokens"} for name in names},
        dynamo=False,
    )


def main(folder):
    manifest = tomllib.loads((MODELS / "e5-small/model.toml").read_text())
    name, revision = manifest.pop("repository"), manifest.pop("revision")
    manifest["tokenizer"] = hf_hub_download(name, "tokenizer.json", revision=revision)
    manifest["weights"] = str(folder / "model.onnx")
    plain = SentenceTransformer(name, revision=revision, device="cpu")
    torch.manual_seed(0)
    dense = SentenceTransformer(modules=[*plain, Dense(384, 32)], device="cpu")
    export(dense, manifest["weights"])

    rows = read_rows(SENTENCES)[:24]
    texts, gaps = [*(row["text"] for row in rows), "Naïve café 東京 🙂", "so long " * 300], {}
    for kind, model, output in [("dense", dense, None), ("pooled", plain, OUTPUTS[0])]:
        (folder / kind).mkdir()
        (folder / kind / "model.toml").write_text(toml(**manifest, output=output))
        models = ModelRepository(folder)
        for role, prompt in {"query": "query: ", "document": "passage: "}.items():
            theirs = model.encode(texts, prompt=prompt, normalize_embeddings=True, batch_size=1)
            ours = models.embed(kind, texts, role=role).batch.vectors[:, 0]
            gaps[f"{kind} {role}"] = float(np.abs(ours - theirs).max())
    vectors, labels = theirs[: len(rows)], np.array([row["label"] for row in rows])
    score = embedgauge.score(vectors, labels, device="cpu").scores["precision_at_1"].value
    nearest = (vectors @ vectors.T - 9 * np.eye(len(rows))).argmax(1)
    by_hand = float(np.mean(labels[nearest] == labels))
    print(json.dumps({"gaps": gaps, "precision_at_1": score, "by_hand": by_hand}))


if __name__ == "__main__":
    main(Path(sys.argv[1]))
