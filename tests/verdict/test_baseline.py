import shutil
from pathlib import Path

import numpy as np
import pytest

from embedgauge.errors import InvalidInputError, StorageError
from embedgauge.storage.store import Reference, Store
from embedgauge.verdict import build as baseline_module
from embedgauge.verdict.baseline import Baseline
from tests.support.verdicts import build, encode, verdict

GOLDEN = Path(__file__).parents[1] / "data" / "state-1.sqlite3"
LABELS = np.arange(360) % 12


def warnings(info):
    return [notice.code for notice in info.warnings]


def test_a_baseline_describes_itself():
    info, payload = build(encode(LABELS), LABELS, encoder="search", version="v3", dataset="faq")
    assert (info.encoder, info.version, info.dataset) == ("search", "v3", "faq")
    assert (info.batch.rows, info.batch.classes, info.kept_rows) == (360, 12, 360)
    assert info.warnings == []
    assert payload == build(encode(LABELS), LABELS, k=9)[1]


@pytest.mark.parametrize(
    ("vectors", "message"), [(np.ones((99, 4)), "collapsed encoder"), (np.eye(1), "one row")]
)
def test_a_baseline_that_can_show_nothing_is_refused(vectors, message):
    with pytest.raises(InvalidInputError, match=message):
        build(vectors, np.arange(len(vectors)) % 3)


@pytest.mark.parametrize(
    ("labels", "warning", "reason"),
    [
        (None, "cannot_judge_quality", "the baseline has no labels"),
        (np.arange(24), "cannot_judge_quality", "no two classes of two rows"),
        (np.zeros(24, int), "cannot_judge_quality", "no two classes of two rows"),
        (LABELS[:24], "small_baseline", "too small"),
    ],
)
def test_a_weak_baseline_is_kept_with_a_warning(labels, warning, reason):
    info, payload = build(encode(LABELS[:24]), labels)
    assert warnings(info) == [warning]
    assert reason in verdict(payload, encode(LABELS, 2), LABELS).reason
    assert verdict(payload, encode(LABELS, 2) + 9, LABELS).moved


def test_a_large_baseline_keeps_its_mix_and_its_rare_classes():
    labels = np.r_[np.zeros(150_000, int), np.ones(45_000, int), 2 + np.arange(5_000) % 50]
    info, payload = build(encode(labels), labels)
    kept = Baseline.decode(payload).sample.counts
    assert kept.tolist() == [3_072, 922] + [64] * 50
    assert (info.kept_rows, info.warnings) == (kept.sum(), [])


def test_the_smallest_classes_go_when_there_is_no_room(monkeypatch):
    monkeypatch.setattr(baseline_module, "_MOST_BYTES", 400 * 24 * 4)
    labels = np.r_[np.arange(3_000) % 300, 300 + np.arange(600) % 20]
    info, payload = build(encode(labels), labels)
    assert (info.kept_rows, warnings(info)) == (400, ["classes_dropped"])
    assert {str(label) for label in range(300, 320)} < set(Baseline.decode(payload).names)


def test_a_payload_that_cannot_be_read_says_what_to_do():
    payload = build(encode(LABELS), LABELS)[1]
    with pytest.raises(StorageError, match="a newer release"):
        Baseline.decode(payload.replace(b'"format":1', b'"format":9'))
    for damaged in (b"", payload[:50], payload[:-4]):
        with pytest.raises(StorageError, match="damaged; set it again"):
            Baseline.decode(damaged)


def test_the_first_releases_state_file_still_serves(tmp_path):
    """Never regenerate the file: a new schema or format adds one beside it."""
    shutil.copy(GOLDEN, tmp_path / "state.sqlite3")
    with Store(tmp_path).serving() as store:
        (info,) = store.list_baselines()
        assert (info.encoder, info.version, info.dataset) == ("org/search", "v1", "faq")
        assert store.load_series() == {("org/search", "v1", "faq"): "{}"}
        assert store.find_reference("probe") == Reference("fingerprint", b"run")
        payload = store.find_baseline("org/search", "faq")
        store.put_baseline(info, payload)

    # Three classes, each scattered by 0.5 around one of the axes.
    codes = np.arange(300) % 3
    labels = np.array(["billing", "café", "7"])[codes]
    healthy = np.eye(3)[codes] + np.random.default_rng(0).normal(0, 0.5, (300, 3))
    found = verdict(payload, healthy, labels)
    assert (found.status, found.moved) == ("ok", False)
    assert found.evidence[0].expected == pytest.approx(0.818, abs=0.005)
    assert verdict(payload, healthy, np.sort(labels)).status == "degraded"
    assert verdict(payload, healthy + 9).moved
