import asyncio
import subprocess
import sys
from pathlib import Path

import numpy as np
import pandas as pd
import pytest
import torch

import embedgauge
from embedgauge import AsyncClient, Client, errors
from tests.support.coverage import Case, sample
from tests.support.server import sample_value, serve, wait_until

MODELS = Path(__file__).parents[2] / "models"
VECTORS, NOISY, LABELS = sample(Case(240, 4, "noise"), 0)


@pytest.fixture(scope="module")
def server(tmp_path_factory):
    flags = ("--models", MODELS, "--probes", MODELS / "probes.toml")
    tokens = {"EMBEDGAUGE_TOKEN": "scoring-token-0123456789", "EMBEDGAUGE_ADMIN_TOKEN": "a" * 24}
    with serve(tmp_path_factory.mktemp("client"), *flags, env=tokens) as running:
        yield running


@pytest.fixture
def client(server):
    with Client(server.url, token="a" * 24) as opened:
        yield opened


def values(result):
    return {name: score.value for name, score in result.scores.items()}


@pytest.mark.parametrize("kind", [np.asarray, torch.tensor, pd.DataFrame, np.ndarray.tolist])
def test_the_result_is_the_one_made_in_process(client, kind):
    options = {"k": 3, "margin": 0.1, "normalize": True, "scores": ["batch_hard_triplet_loss"]}
    name = "org/m&o=del #é+"
    result = client.score(kind(VECTORS), pd.Series(LABELS), encoder=name, **options)
    assert isinstance(result, embedgauge.ScoreResult)
    assert result.encoder == name
    assert values(result) == pytest.approx(values(embedgauge.score(VECTORS, LABELS, **options)))


def test_features_keep_their_partitions(client):
    result = client.score(features=np.stack([VECTORS, NOISY], axis=1))
    assert (result.batch.partitions, result.batch.classes) == (2, None)


@pytest.mark.parametrize(
    ("classes", "named"),
    [
        ([2**53, 2**53 + 1], None),
        ([2**64 - 1, 2**64 - 2], None),
        ([-1, 2**63], ["-1", str(2**63)]),
        ([2**100, 2**100 + 1], [str(2**100), str(2**100 + 1)]),
        (["7", "007"], None),
        (["a", "a\0"], None),
        ([" ", "🙂 "], None),
        ([True, False], None),
    ],
)
def test_labels_arrive_exact(client, classes, named):
    result = client.score(VECTORS[:8], classes * 4, explain=True)
    assert {repr(c.label) for c in result.explanation.classes} == set(map(repr, named or classes))


def test_a_baseline_is_set_used_listed_and_deleted(client):
    info = client.set_baseline(VECTORS, LABELS, encoder="org/search", dataset="a b")
    assert [(b.encoder, b.created) for b in client.baselines()] == [("org/search", info.created)]
    assert client.score(VECTORS, LABELS, encoder="org/search", dataset="a b").verdict.status == "ok"
    client.delete_baseline("org/search", "a b")
    with pytest.raises(errors.NotFoundError, match="org/search"):
        client.delete_baseline("org/search", "a b")


def test_a_comparison_is_the_one_made_in_process(client):
    given = {"ids": range(240), "candidate_ids": range(239, -1, -1), "scores": "map_at_r"}
    remote = client.compare(VECTORS, NOISY[::-1], LABELS, tolerance=0.2, **given)
    local = embedgauge.compare(VECTORS, NOISY[::-1], LABELS, tolerance=0.2, **given)
    assert (remote.outcome, remote.gate) == ("pass", local.gate)
    assert remote.scores["map_at_r"].low == pytest.approx(local.scores["map_at_r"].low, abs=1e-4)


def test_a_model_takes_a_data_frame(client):
    assert "wine" in [model.name for model in client.models().models]
    table = pd.read_csv(MODELS / "wine" / "held-out.csv")
    inputs = table.drop(columns=["id", "label"])
    result = client.score(model="wine", inputs=inputs, labels=table.label, ids=table.id)
    assert (result.batch.rows, result.batch.classes) == (len(table), 3)


def test_a_reset_probe_runs_again(client):
    first = wait_until(lambda: client.probes()[0].last_run)
    client.reset_probe("wine")
    wait_until(lambda: client.probes()[0].last_run.finished > first.finished)
    with pytest.raises(errors.NotFoundError):
        client.reset_probe("beer")


def test_a_retired_version_leaves_the_metrics(client):
    for version in ("", "v2"):
        client.score(VECTORS, LABELS, encoder="retired", version=version)
    client.delete_series("retired", version="")
    assert sample_value(client.metrics(), "embedgauge_batches_total", encoder="retired") == 1


def test_nan_is_refused_by_row_and_the_service_hears_of_it(client):
    with pytest.raises(errors.NonFiniteError, match="row 1 holds NaN"):
        client.score([[0, 1], [np.nan, 1]], encoder="emits-nan")
    counted = {"encoder": "emits-nan", "code": "non_finite"}
    assert sample_value(client.metrics(), "embedgauge_refused_batches_total", **counted) == 1


def test_tokens(server, monkeypatch):
    # Refused before the body is read, which must not look like a broken connection.
    with Client(server.url, token="wrong", retries=0) as stranger:
        with pytest.raises(errors.UnauthorizedError):
            stranger.score(np.ones((20_000, 384), np.float32))
        assert stranger.healthy()
    monkeypatch.setenv("EMBEDGAUGE_TOKEN", "scoring-token-0123456789\n")
    with Client(server.url) as scorer:
        assert scorer.score(VECTORS).batch.rows == 240
        with pytest.raises(errors.ForbiddenError):
            scorer.delete_series("any")


def test_the_async_client_does_the_same(server):
    async def use():
        async with AsyncClient(server.url, token="a" * 24) as client:
            assert await client.ready()
            with pytest.raises(errors.TooLargeError, match="dimensions"):
                await client.score(np.ones((2, 20_000)))
            return await asyncio.gather(*(client.score(VECTORS[:rows]) for rows in (10, 20, 30)))

    assert [result.batch.rows for result in asyncio.run(use())] == [10, 20, 30]
    public = [{n for n in vars(kind) if not n.startswith("_")} for kind in (Client, AsyncClient)]
    assert public[0] == public[1]


def test_the_client_needs_no_torch(server):
    script = (
        f"import sys, embedgauge; client = embedgauge.Client({server.url!r}, token='a' * 24);"
        "client.score([[0, 1], [1, 0]]); assert 'torch' not in sys.modules"
    )
    subprocess.run([sys.executable, "-c", script], check=True)
