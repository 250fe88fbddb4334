import shutil

import numpy as np
import pytest
from playwright.sync_api import sync_playwright

import embedgauge
from embedgauge.batch import make_batch
from embedgauge.engine.compute import CPU
from embedgauge.jobs.context import JobContext
from embedgauge.jobs.scoring import score_batch
from embedgauge.report.page import ScoreReport, comparison_report
from embedgauge.report.sketch import sketch
from embedgauge.verdict.baseline import Baseline
from embedgauge.verdict.build import build_baseline
from embedgauge.wire.options import Options
from tests.support.coverage import Case, sample, unit

ODD = '</title><img src=x onerror="document.title=1">&amp;{{7*7}}'
QUIET = "gpu quic background-networking component-update sync"
VECTORS, NOISY, LABELS = sample(Case(300, 10, "noise"), 0)
RUINED = unit(VECTORS + 0.3 * np.random.default_rng(0).normal(size=VECTORS.shape))


@pytest.fixture(scope="module")
def browser():
    if not (chromium := shutil.which("chromium") or shutil.which("google-chrome")):
        pytest.skip("needs chromium on PATH")
    flags = ["--no-first-run", *(f"--disable-{feature}" for feature in QUIET.split())]
    with sync_playwright() as playwright:
        yield playwright.chromium.launch(executable_path=chromium, args=flags, timeout=240_000)


@pytest.fixture
def show(browser, tmp_path):
    """Opens a page from disk, and checks that it is whole, fits and asks for nothing else."""
    page, complaints, requests = browser.new_page(offline=True), [], []
    page.set_default_timeout(240_000)
    page.on("console", lambda message: complaints.append(message.text))
    page.on("request", lambda request: requests.append(request.url))

    def open_page(html):
        path = tmp_path / "report.html"
        path.write_text(html, encoding="utf-8")
        page.goto(path.as_uri())
        assert (complaints, requests) == ([], [path.as_uri()])
        for width in (400, 1200):
            page.set_viewport_size({"width": width, "height": 800})
            assert page.evaluate("document.documentElement.scrollWidth") <= width
        return page

    yield open_page
    page.close()


def report_of(vectors, labels=None, **options):
    report = ScoreReport()
    result = embedgauge.score(vectors, labels, explain=True, **options)
    report.add("file", result, make_batch(vectors, labels))
    return report.html()


@pytest.mark.parametrize("classes", [10, 77])
def test_a_comparison_shows_both_encoders_and_keeps_text_as_text(show, classes):
    current, _, codes = sample(Case(400, classes, "noise"), 0)
    candidate = current + 0.3 * np.random.default_rng(0).normal(size=current.shape)
    labels = [f"{ODD}{code}" for code in codes]
    found = embedgauge.compare(current, candidate, labels, scores="map_at_r")
    batches = make_batch(current, labels), make_batch(candidate)
    page = show(comparison_report(found, *batches, names=("old", ODD)))

    assert page.inner_text("h1") == "Fail"
    assert page.title() == f"Fail: {ODD} · embedgauge"
    assert f"{found.scores['map_at_r'].candidate:.4f}" in page.inner_text("tr.gate")
    assert page.inner_text("td.text") == found.worse_classes[0].label
    assert page.locator("img, script").count() == 0
    assert page.locator(".histogram .positive, .histogram .negative").count() == 4
    assert page.locator(".map path").count() == 2 * len(set(labels))
    left, right = (chart.bounding_box() for chart in page.locator(".map").all())
    assert left["y"] == right["y"]
    assert left["x"] + left["width"] < right["x"]


def test_many_results_put_the_gravest_first(show):
    _, payload = build_baseline(make_batch(VECTORS, LABELS), Options(), CPU)
    context, report = JobContext(find_baseline=lambda *_: Baseline.decode(payload)), ScoreReport()
    for title, vectors in {"fine": VECTORS, ODD: RUINED}.items():
        batch = make_batch(vectors, LABELS)
        report.add(title, score_batch(batch, Options(explain=True), context), batch)
    report.add_failure("bad\u202e.csv", ODD)
    page = show(report.html())

    assert page.locator("h1").all_inner_texts() == ["1 failed, 1 degraded, 1 ok", "Degraded", "OK"]
    assert page.inner_text(".warning") == f"bad\\u202e.csv {ODD}"
    assert page.inner_text("td.text") == ODD
    assert page.get_by_text("Against the baseline").count() == 2
    assert page.get_by_text("Hardest rows").count() == 2


@pytest.mark.parametrize(
    ("vectors", "labels", "heading", "curves"),
    [
        (VECTORS, None, "Scored", 1),
        (VECTORS, [0] * 300, "Scored", 1),
        (VECTORS, range(300), "Scored", 1),
        (VECTORS[:1], [0], "Scored", 0),
        (VECTORS[:, :1], LABELS, "Scored", 2),
        (VECTORS * 1e30, LABELS, "Scored", 2),
        (VECTORS * 1e-30, LABELS, "Scored", 2),
        (np.stack([VECTORS, NOISY], axis=1), LABELS, "Scored", 2),
        (np.zeros_like(VECTORS), LABELS, "Collapsed", 2),
    ],
)
@pytest.mark.filterwarnings("error::RuntimeWarning")
def test_unusual_batches_are_drawn(show, vectors, labels, heading, curves):
    page = show(report_of(vectors, labels))
    assert page.inner_text("h1") == heading
    assert page.locator(".histogram .positive, .histogram .negative").count() == curves
    assert page.locator(".map path").count() >= 1


def test_a_comparison_without_labels_says_why_it_cannot_decide(show):
    found = embedgauge.compare(VECTORS[:8], NOISY[:8])
    page = show(comparison_report(found, *map(make_batch, (VECTORS[:8], NOISY[:8])), names="ab"))
    assert "no labels" in page.inner_text("header.inconclusive .lead")


def test_the_page_stays_small():
    random, report = np.random.default_rng(0), ScoreReport()
    result = embedgauge.score(VECTORS, LABELS, explain=True)
    huge = make_batch(random.normal(size=(200_000, 4)), np.arange(200_000) // 4)
    report.add("huge", result, huge)
    for number in range(2_000):
        report.add(f"file {number}", result)
    html = report.html()
    assert "2,001 scored" in html
    assert "and 1,801 more results" in html
    assert len(html) < 200_000


def test_distances_are_within_and_between_classes():
    labels = np.arange(100) % 5
    vectors = 3 * np.hstack([np.eye(5)[labels], np.eye(100)])
    drawn = sketch(make_batch(vectors, labels), [], normalize=True)
    assert drawn.positive == pytest.approx(1)
    assert drawn.negative == pytest.approx(2**0.5)


def test_the_map_keeps_classes_together():
    drawn = sketch(make_batch(np.eye(32)[LABELS] + 0.5 * VECTORS, LABELS), [], normalize=False)
    on_map = embedgauge.score(drawn.graph.layout(), drawn.labels.codes, scores="map_at_r")
    assert on_map.scores["map_at_r"].value > 0.95
