import gzip
import json
from pathlib import Path

import numpy as np
import pytest

from tests.support.bodies import JSON, NPZ, SMALL, as_json, as_npz, claiming, clusters, zipped

CASES = json.loads((Path(__file__).parents[1] / "data" / "loss-cases.json").read_text())
FORM = {"Content-Type": "application/x-www-form-urlencoded"}


@pytest.mark.parametrize(
    ("headers", "encode"), [(JSON, as_json), (NPZ, as_npz)], ids=["json", "npz"]
)
@pytest.mark.parametrize("case", CASES, ids=lambda case: case["name"])
def test_reference_losses(server, case, headers, encode):
    body = encode(**case["request"] | {"scores": list(case["expected"])})
    scores = server.http.post("/score", content=body, headers=headers).json()["scores"]
    for name, expected in case["expected"].items():
        if expected is None:
            assert scores[name]["value"] is None
            assert scores[name]["reason"]
        else:
            assert abs(scores[name]["value"] - expected) <= 1e-5 + 1e-5 * abs(expected), name


def test_the_reply(server):
    reply = server.http.post("/score?encoder=org/é&version=v3", json=SMALL | {"k": 2}).json()
    assert reply.pop("seconds") > 0
    assert server.http.get(f"/runs/{reply.pop('run_id')}").json()["version"] == "v3"
    assert reply.pop("scores")["precision_at_1"]["value"] == 1
    assert reply == {
        "encoder": "org/é",
        "version": "v3",
        "dataset": "default",
        "batch": {"rows": 4, "partitions": 1, "dimensions": 2, "classes": 2},
        "warnings": [],
        "verdict": None,
        "device": "cpu",
    }
    labels = {"encoder": "org/é", "version": "v3", "dataset": "default", "params": "default"}
    assert server.metric("embedgauge_precision_at_1", **labels) == 1
    assert server.metric("embedgauge_workers", device="cpu") == 1


def test_gzip_chunks_and_a_charset_change_nothing(server):
    text = as_json(**SMALL)
    packed = gzip.compress(text)
    headers = {"Content-Type": "Application/JSON; charset=utf-8", "Content-Encoding": "gzip"}
    plain = server.http.post("/score", content=text, headers=JSON)
    fancy = server.http.post("/score", content=iter([packed[:9], packed[9:]]), headers=headers)
    assert fancy.json()["scores"] == plain.json()["scores"]


def test_scores_may_be_repeated_in_the_query(server):
    reply = server.http.post("/score?scores=mean_norm&scores=silhouette,uniformity", json=SMALL)
    assert list(reply.json()["scores"]) == ["silhouette", "uniformity", "mean_norm"]


def small(**changes):
    return as_json(**SMALL | changes)


NAN = [[0, 1], [0, 1], [1, np.nan], [1, 0]]
PICKLED = as_npz(**SMALL | {"labels": np.array([0, 0, 1, None])})


@pytest.mark.parametrize(
    ("query", "headers", "body", "status", "code", "detail"),
    [
        ("", JSON, small(embeddings=NAN), 422, "non_finite", "embeddings row 2 holds NaN"),
        ("", NPZ, as_npz(embeddings=NAN), 422, "non_finite", "embeddings row 2 holds NaN"),
        ("", JSON, small(embeddings=[[0], [None]]), 422, "non_finite", "embeddings row 1"),
        ("", JSON, small(embeddings=[[0], [1, 2]]), 422, "invalid_input", "embeddings row 1"),
        ("", JSON, small(embeddings=[]), 422, "invalid_input", "embeddings is empty"),
        ("", JSON, small(labels=[0, 1]), 422, "invalid_input", "labels has 2 entries for 4"),
        ("", JSON, small(labels=[1, "1", 2, 2]), 422, "invalid_input", "labels row 1"),
        ("", JSON, small(features=[[[1]]]), 422, "invalid_input", "exactly one of"),
        ("", JSON, b"{}", 422, "invalid_input", "exactly one of"),
        ("", JSON, b"[[1]]", 422, "invalid_input", "must be a JSON object"),
        ("", JSON, small(model="wine"), 422, "invalid_input", "model and inputs go together"),
        ("", JSON, as_json(model="../x", inputs=["a"]), 422, "invalid_input", "unknown model"),
        ("", JSON, small(temprature=1), 422, "invalid_option", "did you mean 'temperature'"),
        ("", JSON, small(temperature=0), 422, "invalid_option", "temperature"),
        ("", JSON, small(candidate=[[1]]), 422, "invalid_option", "'candidate'"),
        ("?marginn=1", JSON, small(), 422, "invalid_option", "did you mean 'margin'"),
        ("?k=2", JSON, small(k=3), 422, "invalid_option", "k differs"),
        ("?k=2&k=3", JSON, small(), 422, "invalid_option", "'k' twice"),
        ("?encoder=a%0Ab", JSON, small(), 422, "invalid_option", "printable"),
        ("?encoder=%FF", JSON, small(), 400, "undecodable", "query is not UTF-8"),
        ("", JSON, small()[:-9], 400, "undecodable", "not JSON"),
        ("", JSON, b"", 400, "undecodable", "empty"),
        ("", JSON, as_npz(**SMALL), 400, "undecodable", "application/x-npz"),
        ("", NPZ, PICKLED, 400, "undecodable", "'labels' holds pickled"),
        ("", NPZ, as_npz(**SMALL)[:-9], 400, "undecodable", "cut short"),
        ("", JSON, b"[" * 10**6, 413, "too_large", "nested"),
        ("", NPZ, zipped({"embeddings": claiming((10**6, 10**6))}), 413, "too_large", "inflates"),
        ("", JSON, as_json(embeddings=[[0]] * 200_001), 413, "too_large", "200,001 vectors"),
        ("", FORM, small(), 415, "unsupported_media_type", "-H 'Content-Type: application/json'"),
        ("", {}, small(), 415, "unsupported_media_type", "is missing"),
        ("", JSON | {"Content-Encoding": "br"}, small(), 415, "unsupported_media_type", "gzip"),
    ],
    ids=range(31),
)
def test_bad_input_gets_its_problem(server, query, headers, body, status, code, detail):
    before = server.metric("embedgauge_refused_batches_total", code=code) or 0
    reply = server.http.post(f"/score{query}", content=body, headers=headers)
    problem = reply.json()
    assert (reply.status_code, problem["status"], problem["code"]) == (status, status, code)
    assert reply.headers["content-type"] == "application/problem+json"
    assert detail in problem["detail"]
    assert len(reply.content) < 400
    assert server.metric("embedgauge_refused_batches_total", code=code) == before + 1
    assert server.http.post("/score", json=SMALL).is_success
    assert server.metric("embedgauge_worker_restarts_total") == 0


def test_an_encoder_that_emits_nan_is_named_in_the_metrics(server):
    server.http.post("/score", content=small(embeddings=NAN, encoder="nan"), headers=JSON)
    server.http.post("/score?encoder=nan", content=as_npz(embeddings=NAN), headers=NPZ)
    assert server.metric("embedgauge_refused_batches_total", encoder="nan", code="non_finite") == 2
    assert server.metric("embedgauge_batches_total", encoder="nan") is None


def test_a_retried_batch_is_counted_once(server):
    replies = [
        server.http.post("/score?encoder=retried", json=SMALL, headers={"Idempotency-Key": key})
        for key in ("first", "first", "second")
    ]
    assert replies[1].json()["scores"] == replies[0].json()["scores"]
    assert [len(reply.json()["warnings"]) for reply in replies] == [0, 1, 0]
    assert server.metric("embedgauge_batches_total", encoder="retried") == 2


@pytest.mark.parametrize(
    ("headers", "encode"), [(JSON, as_json), (NPZ, as_npz)], ids=["json", "npz"]
)
def test_compare(server, headers, encode):
    batch = clusters(1) | {"ids": np.arange(256), "encoder": "gated"}

    def outcome(candidate, ids):
        body = encode(**batch, candidate=candidate, candidate_ids=ids)
        reply = server.http.post("/compare?tolerance=0.02", content=body, headers=headers).json()
        return reply["outcome"], reply["index_compatible"]

    assert outcome(batch["embeddings"][::-1], batch["ids"][::-1]) == ("pass", True)
    assert outcome(batch["embeddings"][:, :2], batch["ids"]) == ("fail", False)
    assert server.metric("embedgauge_batches_total", encoder="gated") is None


def test_compare_names_the_candidate_in_its_errors(server):
    assert "candidate is missing" in server.http.post("/compare", json=SMALL).json()["detail"]
    reply = server.http.post("/compare", content=small(candidate=NAN), headers=JSON)
    assert "candidate row 2 holds NaN" in reply.json()["detail"]


def test_a_model_stands_in_for_vectors(server):
    models = {model["name"]: model for model in server.http.get("/models").json()["models"]}
    rows = [dict.fromkeys(models["wine"]["columns"], row) for row in range(8)]
    body = {"model": "wine", "inputs": rows, "labels": [0, 1] * 4, "encoder": "by-model"}
    reply = server.http.post("/score", json=body).json()
    assert (reply["batch"]["rows"], reply["batch"]["partitions"]) == (
        8,
        models["wine"]["partitions"],
    )
    assert reply["provider"] == "CPUExecutionProvider"
    assert server.http.put("/baselines", json=body).json()["batch"] == reply["batch"]


def test_unknown_paths_and_methods_are_problems_and_no_new_labels(server):
    lost = server.http.post("/scores")
    assert (lost.status_code, lost.json()["code"]) == (404, "not_found")
    assert "did you mean '/score'" in lost.json()["detail"]
    wrong = server.http.post("/baselines")
    assert (wrong.status_code, wrong.headers["allow"]) == (405, "DELETE, GET, PUT")
    assert server.metric("embedgauge_http_requests_total", route="/scores") is None
    assert server.metric("embedgauge_http_requests_total", route="other", status="404") >= 1
