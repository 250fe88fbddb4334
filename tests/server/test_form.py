"""Files in a multipart form, as the pages and `curl -F` send them."""

import io

import numpy as np
import pytest

import embedgauge
from tests.support.bodies import as_npz, clusters

BATCH = clusters(1, rows=96, spread=0.6)
VECTORS, LABELS = BATCH["embeddings"], list(map(str, BATCH["labels"]))
SEARCH = {"queries": VECTORS[:8], "corpus": VECTORS[8:]}
QRELS = {str(query): {str(query * 3): 1} for query in range(8)}
TREC = "".join(f"{query} 0 {query * 3} 1\n" for query in range(8))


def csv(vectors, order=slice(None)):
    header = ["ticket", "topic", *(f"e{n}" for n in range(vectors.shape[1]))]
    rows = [[f"t{n}", LABELS[n], *map(str, row.tolist())] for n, row in enumerate(vectors)]
    return "\n".join(map(",".join, [header, *rows[order]]))


def npy(array):
    np.save(file := io.BytesIO(), array)
    return file.getvalue()


def values(scores):
    return {name: dict(score)["value"] for name, score in scores.items()}


def test_a_table_with_a_named_column_scores_as_its_arrays_do(server):
    files, columns = {"file": ("../up/rows.CSV", csv(VECTORS))}, {"label_column": "topic"}
    reply = server.http.post("/score?record=false", files=files, data=columns).json()
    assert values(reply["scores"]) == pytest.approx(values(embedgauge.score(**BATCH).scores))


def test_two_files_are_paired_on_their_key(server):
    files = {"file": ("a.csv", csv(VECTORS)), "candidate": ("b.csv", csv(VECTORS, np.s_[::-1]))}
    reply = server.http.post("/compare", files=files, data={"label_column": "topic"}).json()
    assert reply["scores"]["map_at_r"]["difference"] == 0
    assert any("b.csv: rows are matched on 'ticket'" in w["message"] for w in reply["warnings"])


@pytest.mark.parametrize("bundled", [True, False])
def test_a_search_from_one_file_or_several(server, bundled):
    parts = {name: (f"{name}.npy", npy(array)) for name, array in SEARCH.items()}
    files = {"file": ("search.npz", as_npz(**SEARCH))} if bundled else parts
    reply = server.http.post("/score", files=files | {"qrels": ("qrels.txt", TREC)}).json()
    expected = embedgauge.score(**SEARCH, qrels=QRELS)
    assert values(reply["scores"]) == pytest.approx(values(expected.scores))


def test_two_searches_are_compared(server):
    files = {name: (f"{name}.npz", as_npz(**SEARCH)) for name in ("file", "candidate")}
    reply = server.http.post("/compare", files=files | {"qrels": ("qrels.txt", TREC)}).json()
    assert reply["scores"]["ndcg@10"]["difference"] == 0


@pytest.mark.parametrize(
    ("files", "data", "status", "cause"),
    [
        ({"file": ("a.csv", "1,2\n3,x\n")}, {}, 422, "a.csv: "),
        ({"labels": ("a.txt", "a\n")}, {}, 422, "give the vectors as 'file'"),
        ({"fiel": ("a.csv", "1,2\n")}, {}, 422, "did you mean 'file'"),
        ({"file": ("a.csv", "1,2\n")}, {"encoder": "x"}, 422, "in the query"),
        ({"file": ("a.csv", "1,2\n")}, {"labels": "/etc/passwd"}, 422, "must be a file"),
        ({"file": ("a.h5", "x")}, {}, 415, "only on the command line"),
        ({"file": ("a.pt", "x")}, {}, 415, "a.pt: "),
    ],
)
def test_a_fault_is_named_without_a_path_of_the_server(server, files, data, status, cause):
    reply = server.http.post("/score", files=files, data=data)
    assert reply.status_code == status
    assert cause in reply.json()["detail"]
    assert "embedgauge-" not in reply.text
