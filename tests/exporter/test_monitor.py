import asyncio
from dataclasses import dataclass

import pytest
from prometheus_client import CollectorRegistry, generate_latest

from embedgauge.errors import NotFoundError, StorageError
from embedgauge.exporter import monitor as monitor_module
from embedgauge.exporter.collector import MonitorCollector
from embedgauge.exporter.monitor import Monitor
from embedgauge.storage.store import Store
from embedgauge.wire.options import Options
from embedgauge.wire.result import ScoreResult
from tests.support.server import sample_value

TTL = 100
LOSS = "batch_hard_triplet_loss"
EVIDENCE = {"score": "triplet_accuracy", "observed": 0.8, "expected": 0.9, "low": 0.85}
EVIDENCE |= {"high": 0.95, "z": -6}


@dataclass
class Watch:
    """A monitor on a real store, with a clock that the test moves."""

    store: Store
    now: float = 1000

    def start(self, max_score_sets=3):
        self.monitor = Monitor(
            self.store, score_ttl=TTL, max_score_sets=max_score_sets, clock=lambda: self.now
        )
        return self

    def record(
        self, value=1.0, status=None, *, key=None, moved=False, warnings=(), rows=8, **given
    ):
        """Returns the codes of the reply's warnings."""
        options = Options(**given)
        verdict = {"status": status, "moved": moved, "summary": "", "evidence": [EVIDENCE]}
        result = ScoreResult(
            **options.model_dump(include={"encoder", "version", "dataset"}),
            batch={"rows": rows, "partitions": 1, "dimensions": 2, "classes": None},
            scores={name: {"value": value, "anchors": 8} for name in (LOSS, "precision_at_1")},
            warnings=[{"code": code, "message": ""} for code in warnings],
            verdict=status and verdict,
            device="cpu",
            seconds=0,
        )
        recorded = asyncio.run(self.monitor.record(result, options, key))
        return [notice.code for notice in recorded.warnings]

    def text(self):
        registry = CollectorRegistry()
        registry.register(MonitorCollector(self.monitor))
        return generate_latest(registry).decode()

    def __call__(self, name, **labels):
        return sample_value(self.text(), f"embedgauge_{name}", **labels)


@pytest.fixture
def watch(tmp_path):
    with Store(tmp_path) as store:
        yield Watch(store).start()


def test_unlike_numbers_never_share_a_series(watch):
    watch.record(1.0)
    watch.record(2.0, k=5, margin=0.2)
    assert watch(LOSS, params="default") == 1
    assert watch(LOSS, params="k=5,margin=0.2") == 2
    assert watch("precision_at_1") == watch("precision_at_1", params="default") == 2
    assert (watch("batch_rows"), watch("batch_classes"), watch("batches_total")) == (8, None, 2)


def test_an_undefined_score_has_no_series_even_after_a_defined_one(watch):
    watch.record(None)
    assert watch(LOSS) is watch("score_observations_total") is None
    watch.record(1.0)
    watch.record(None)
    assert watch(LOSS) is None
    assert watch("score_observations_total", score=LOSS) == 1


def test_the_counters_give_the_mean_of_signed_scores(watch):
    for value in (3.0, -5.0, 0.5):
        watch.record(value)
    sums = [watch(f"score_{p}_total", score=LOSS) for p in ("positive", "negative", "observations")]
    assert sums == [3.5, 5, 3]


def test_one_huge_loss_does_not_swallow_the_later_ones(watch):
    for value in (1e30, 1.25, 1.25):
        watch.record(value)
    assert watch("score_positive_total", score=LOSS) == 2.5


def test_a_short_last_batch_clears_no_alarm(watch):
    watch.record(status="degraded", moved=True, warnings=["collapsed"])
    watch.record(status="inconclusive", rows=3)
    assert [watch(name) for name in ("degraded", "moved", "collapsed")] == [1, 1, 1]
    watch.record(status="ok")
    assert [watch(name) for name in ("degraded", "moved", "collapsed")] == [0, 0, 0]


def test_scores_expire_but_state_stays(watch):
    watch.record(status="degraded")
    watch.now += TTL
    assert (watch(LOSS), watch("evidence_low", score="triplet_accuracy")) == (1, 0.85)
    watch.now += 1
    assert watch(LOSS) is watch("score_positive_total") is watch("evidence_low") is None
    assert (watch("last_scored_timestamp_seconds"), watch("degraded")) == (1000, 1)


def test_record_false_changes_nothing(watch):
    before = watch.text()
    watch.record(status="degraded", record=False)
    assert watch.text() == before


def test_an_inconclusive_batch_leaves_degraded_as_it_was(watch):
    seen = []
    for status in (None, "inconclusive", "degraded", "inconclusive", "ok", "inconclusive"):
        watch.record(status=status)
        seen.append(watch("degraded"))
    assert seen == [None, 0, 1, 1, 0, 0]
    assert watch("verdicts_total", status="inconclusive") == 3
    assert watch("verdict_status") == watch("verdict_status", status="inconclusive") == 1


def test_a_first_bad_batch_between_two_scrapes_is_not_lost(watch):
    watch.record(status="degraded", moved=True, warnings=["collapsed"])
    watch.now += 1
    watch.record(status="ok")
    for event in ("degraded", "moved", "collapsed"):
        assert (watch(event), watch(f"last_{event}_timestamp_seconds")) == (0, 1000)


def test_a_restart_changes_no_metric(watch):
    watch.record(-2.0, "degraded", moved=True, encoder='org/"é"\\', k=3)
    watch.record(encoder="retired")
    asyncio.run(watch.monitor.delete("retired", None, None))
    before = watch.text()
    assert watch.start().text() == before
    assert watch("degraded", encoder='org/"é"\\') == 1


def test_state_as_first_stored_still_loads(watch):
    stored = """{"last_scored": 990.0, "batches": 4, "collapsed": false,
        "batch": {"rows": 8, "partitions": 1, "dimensions": 2, "classes": 2},
        "standing": {"status": "degraded", "degraded": true, "moved": false, "evidence": []},
        "verdicts": {"degraded": 1}, "last_events": {"degraded": 990.0},
        "readings": [{"score": "mean_norm", "params": "default", "options": {"k": 1},
            "value": 0.5, "at": 990.0, "positive": 2.0, "negative": 0.0, "observations": 4}]}"""
    watch.store.save_series({("e", "", "d"): stored})
    watch.start()
    assert (watch("degraded"), watch("mean_norm"), watch("batches_total")) == (1, 0.5, 4)


def test_a_failed_write_is_reported_and_made_up_for(watch, monkeypatch):
    def full_disk(states):
        raise StorageError("the disk is full")

    with monkeypatch.context() as patch:
        patch.setattr(watch.store, "save_series", full_disk)
        assert watch.record(status="degraded", encoder="a") == ["not_saved"]
    assert (watch("degraded"), watch("state_write_failures_total")) == (1, 1)
    assert watch.record(encoder="b") == []
    assert watch.start()("degraded", encoder="a") == 1


def test_a_retry_is_counted_once(watch, monkeypatch):
    monkeypatch.setattr(monitor_module, "REMEMBERED_KEYS", 2)
    assert watch.record(status="ok", key="a") == []
    assert watch.record(status="ok", key="a") == ["already_recorded"]
    assert watch.record(key="a", encoder="other") == []
    assert (watch("batches_total", encoder="default"), watch("verdicts_total")) == (1, 1)
    assert watch.record(key="b") == watch.record(key="a") == []


def test_past_the_cap_scores_are_left_out_but_a_known_series_keeps_its_verdict(watch):
    assert watch.record(encoder="a") == watch.record(encoder="a", k=2) == watch.record() == []
    assert watch.record(encoder="new") == ["not_exported"]
    assert watch.record(status="degraded", encoder="a", k=3) == ["not_exported"]
    assert watch.record(2.0, "degraded", encoder="a", k=2) == []
    assert watch("batches_total", encoder="new") is watch(LOSS, params="k=3") is None
    assert (watch("unexported_batches_total"), watch("score_sets")) == (2, 3)
    assert watch("verdicts_total", encoder="a") == 2


def test_a_retry_of_an_unexported_batch_is_told_so_again(watch):
    watch.start(max_score_sets=1).record()
    assert watch.record(encoder="new", key="a") == ["not_exported"]
    assert watch.record(encoder="new", key="a") == ["already_recorded", "not_exported"]
    assert watch("unexported_batches_total") == 1


def test_only_expired_and_replaced_versions_make_room(watch):
    for encoder, version in [("silent", "1"), ("a", "1"), ("a", "2")]:
        watch.record(encoder=encoder, version=version)
        watch.now += 1
    assert watch.record(encoder="b") == ["not_exported"]
    watch.now += TTL
    assert watch.record(encoder="b") == []
    assert watch.record(encoder="c") == ["not_exported"]
    kept = {("silent", "1", "default"), ("a", "2", "default"), ("b", "", "default")}
    assert watch.start().monitor.series.keys() == kept


def test_refusals_are_counted_past_the_cap_too(watch):
    for encoder in ("a", "a", "b", "c", "d", "e"):
        watch.monitor.count_refusal(encoder, "non_finite")
    counts = [watch("refused_batches_total", encoder=name) for name in ("a", "c", "d", "")]
    assert counts == [2, 1, None, 2]
    assert watch("last_refused_timestamp_seconds", encoder="a", code="non_finite") == 1000


def test_deleting_takes_only_what_matches(watch):
    for version in ("", "1", "2"):
        watch.record(encoder="a", version=version)
    watch.monitor.count_refusal("a", "non_finite")
    asyncio.run(watch.monitor.delete("a", "", None))
    assert (watch("batches_total"), watch("refused_batches_total")) == (2, 1)
    asyncio.run(watch.monitor.delete("a", None, None))
    assert 'encoder="a"' not in watch.text()
    with pytest.raises(NotFoundError):
        asyncio.run(watch.monitor.delete("a", None, None))
