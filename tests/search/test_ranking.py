"""The lists against exact arithmetic, on vectors chosen to break a screen."""

from fractions import Fraction

import llvmlite.binding as llvm
import numpy as np
import pytest
import torch

from embedgauge.batch.search import NONE, StreamedCorpus, make_search_batch
from embedgauge.engine import search, search_kernel
from embedgauge.engine.backends import jit
from embedgauge.engine.backends.jit import Cpu
from embedgauge.engine.compute import Compute
from embedgauge.scores.measurement import Request
from embedgauge.scores.search import measure_search
from embedgauge.scores.table import Params

METRICS = ["cosine", "dot", "euclidean"]
QUERIES, DOCUMENTS = 13, 190


def exact_keys(queries, corpus, metric):
    """Numbers in the order of the true values, from whole numbers of any size."""
    a, b = (np.frompyfunc(int, 1, 1)(side.astype(float) * 2.0**149) for side in (queries, corpus))
    dots, squares = a @ b.T, (b * b).sum(axis=1)
    if metric == "cosine":
        return np.frompyfunc(lambda dot, size: Fraction(dot * abs(dot), size or 1), 2, 1)(
            dots, squares
        )
    return dots if metric == "dot" else 2 * dots - squares


def vectors(kind, random):
    rows, width = QUERIES + DOCUMENTS, int(random.choice([5, 16, 37]))
    x = random.normal(size=(rows, width))
    point = random.normal(size=width)
    made = {
        "plain": lambda: x,
        "one dimension": lambda: x[:, :1],
        "whole numbers": lambda: random.integers(-2, 3, (rows, 4)),
        "bits": lambda: x > 0,
        "scaled signs": lambda: np.sign(random.normal(size=(rows, 300))) / np.sqrt(300),
        "far from the origin": lambda: x + 1e4 * point,
        "one dominant dimension": lambda: x * np.where(np.arange(width), 1, 3e3),
        "lengths far apart": lambda: x * 10 ** random.uniform(-3, 3, (rows, 1)),
        "huge": lambda: x * 3e37,
        "tiny": lambda: x * 1e-40,
        "copies": lambda: x[random.integers(9, size=rows)],
        "collapsed": lambda: np.tile(point, (rows, 1)),
        "nearly collapsed": lambda: point + 3e-7 * x,
        "tight clusters": lambda: x[random.integers(3, size=rows)] + 1e-5 * x,
        "some zeros": lambda: x * (random.random((rows, 1)) < 0.6),
        "all zeros": lambda: x * 0,
    }
    return np.split(made[kind]().astype(np.float32), [QUERIES])


KINDS = [
    *("plain", "one dimension", "whole numbers", "bits", "scaled signs", "far from the origin"),
    *("one dominant dimension", "lengths far apart", "huge", "tiny", "copies", "collapsed"),
    *("nearly collapsed", "tight clusters", "some zeros", "all zeros"),
]


def ranking_of(batch, metric, depth, device="cpu"):
    request = Request((f"recall@{depth}",), Params(metric=metric))
    return measure_search(batch, request, Compute(device)).ranking


@pytest.mark.parametrize("metric", METRICS)
@pytest.mark.parametrize("kind", KINDS)
def test_lists_are_exact_and_ties_go_to_the_less_relevant(kind, metric, device, small_pieces):
    random = np.random.default_rng([KINDS.index(kind), METRICS.index(metric)])
    queries, corpus = vectors(kind, random)
    shape = QUERIES, DOCUMENTS
    grades = random.integers(1, 4, shape) * (random.random(shape) < random.random((QUERIES, 1)))
    groups = [random.integers(5, size=rows) for rows in shape]
    grades[:, 0], groups[1][0] = 1, 9
    batch = make_search_batch(
        queries=queries,
        corpus=corpus,
        qrels=[(*pair, grade) for pair, grade in np.ndenumerate(grades)],
        query_groups=groups[0],
        corpus_groups=groups[1],
    )
    keys = exact_keys(queries, corpus, metric)
    orders = [
        sorted(np.flatnonzero(groups[1] != group), key=lambda row: (-key[row], grade[row]))
        for key, grade, group in zip(keys, grades, groups[0], strict=True)
    ]
    for depth in (1, 20, DOCUMENTS):
        found = ranking_of(batch, metric, depth, device)
        for query, order in enumerate(orders):
            rows, wanted = found.documents[query], order[:depth]
            assert (rows[len(wanted) :] == NONE).all()
            rows = rows[: len(wanted)]
            assert len(set(rows)) == len(rows)
            assert keys[query, rows].tolist() == keys[query, wanted].tolist()
            assert found.grades[query, : len(rows)].tolist() == grades[query, wanted].tolist()
            assert grades[query, rows].tolist() == grades[query, wanted].tolist()


@pytest.mark.parametrize("metric", METRICS)
@pytest.mark.parametrize("spread", [1, 1e-2, 1e-4])
def test_a_long_piece_of_clusters_and_copies_ranks_as_float64_does(spread, metric, device):
    """Here bars rise many times, and tight clusters are searched apart."""
    random = np.random.default_rng(4)
    x = random.normal(size=(4, 24))[random.integers(4, size=6000)]
    x += random.normal(size=x.shape) * np.where(np.arange(6000) % 5, spread, 1)[:, None]
    queries, corpus = (
        x[:20].astype(np.float32),
        x[random.integers(20, 6000, 6000)].astype(np.float32),
    )
    labels, groups = random.integers(3, size=(2, 6000))
    batch = make_search_batch(
        queries=queries,
        corpus=corpus,
        query_labels=labels[:20],
        corpus_labels=labels,
        query_groups=groups[:20],
        corpus_groups=groups,
    )
    found = ranking_of(batch, metric, 30, device)
    a, b = queries.astype(float), corpus.astype(float)
    if metric == "cosine":
        a, b = (side / np.linalg.norm(side, axis=1, keepdims=True) for side in (a, b))
    for query, vector in enumerate(a):
        costs = (-b * vector if metric == "dot" else (b - vector) ** 2).sum(axis=1)
        costs[groups == groups[query]] = np.inf
        expected = np.lexsort((labels == labels[query], costs))[:30]
        assert found.documents[query].tolist() == expected.tolist()


def test_the_screen_spares_nearly_every_pair_its_exact_value(monkeypatch):
    """Also where vectors share an offset, or the corpus is nearly one point or two."""
    random, pairs = np.random.default_rng(0), []
    exact = search.Ranker._exact

    def counted(self, metric, queries, documents, these, those):
        pairs.append(len(these) * (metric == "cosine"))
        return exact(self, metric, queries, documents, these, those)

    monkeypatch.setattr(search.Ranker, "_exact", counted)
    for points, spread in [(1, 1), (1, 1e-2), (1, 1e-6), (1, 0), (2, 1e-6)]:
        x = np.resize(random.normal(size=(points, 64)), (2020, 64))
        x += spread * random.normal(size=x.shape)
        batch = make_search_batch(queries=x[:20], corpus=x[20:], qrels={0: [0]})
        ranker = search.Ranker(batch, "cosine", 10, torch.device("cpu"))
        for piece in search.pieces(batch, torch.device("cpu"), 1 << 20):
            ranker.visit(piece, lambda _: None)
        # About a list of 10 for each query, in each part of the corpus that is searched apart.
        assert 0 < sum(pairs) <= 20 * 12 * (2 * points - 1)
        pairs.clear()


def test_a_streamed_corpus_gives_the_same_lists(device):
    random = np.random.default_rng(1)
    queries, corpus = (random.normal(size=(rows, 9)).astype(np.float16) for rows in (7, 300))
    stream = StreamedCorpus(300, 9, lambda: np.split(corpus, [1, 1, 130]))
    whole, streamed = (
        ranking_of(
            make_search_batch(queries=queries, corpus=each, qrels={0: [3], 4: [200]}),
            "dot",
            50,
            device,
        )
        for each in (corpus, stream)
    )
    assert (whole.documents == streamed.documents).all()
    assert (whole.values == streamed.values).all()


@pytest.mark.skipif(not llvm.get_process_triple().startswith("x86_64"), reason="VNNI is x86's")
@pytest.mark.parametrize(
    "cpu", [Cpu("znver4", "+avx512f,+avx512vnni"), Cpu("alderlake", "+avxvnni")], ids=str
)
def test_the_vnni_kernel_compiles_to_that_instruction_on_any_x86(cpu, monkeypatch):
    monkeypatch.setattr(jit, "CPU", cpu)
    code = search_kernel._SearchKernel("cosine", 8, grouped=False)
    code.ret_void()
    llvm.initialize_native_target()
    llvm.initialize_native_asmprinter()
    machine = llvm.Target.from_default_triple().create_target_machine(cpu.name)
    assert machine.emit_assembly(llvm.parse_assembly(str(code.module))).count("vpdpbusd") >= 12
