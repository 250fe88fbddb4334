"""From a batch to an alert and a panel, through a real server and a real Prometheus."""

import re
import time

import numpy as np
import pytest

from tests.support.bodies import NPZ, as_npz, clusters
from tests.support.deploy import ROOT, dashboards, panels, rules
from tests.support.prometheus import run_prometheus
from tests.support.server import serve, wait_until

AWKWARD_NAMES = ["org/model.v2+(é)", 'it\'s "q" \\ [a|b]* {c}^$', '"} or vector(1) #']

HEALTHY = clusters(1)
# A quarter of the vectors sit on the wrong rows.
MIXED_UP = HEALTHY | {"labels": (HEALTHY["labels"] + (np.arange(256) < 64)) % 8}
ROTATION = np.linalg.qr(np.random.default_rng(0).normal(size=(16, 16)))[0]
FAULTS = {
    "mixed up": (MIXED_UP, {"EmbedgaugeQualityDegraded"}),
    "rotated": (
        HEALTHY | {"embeddings": HEALTHY["embeddings"] @ ROTATION},
        {"EmbedgaugeSpaceMoved"},
    ),
    "collapsed": (
        HEALTHY | {"embeddings": np.ones((256, 16))},
        {"EmbedgaugeCollapsed", "EmbedgaugeQualityDegraded", "EmbedgaugeSpaceMoved"},
    ),
    "nan": (HEALTHY | {"embeddings": np.full((256, 16), np.nan)}, {"EmbedgaugeNonFiniteVectors"}),
}


def set_baseline(server, encoder):
    body = as_npz(**clusters(0, rows=1024))
    reply = server.http.put("/baselines", content=body, headers=NPZ, params={"encoder": encoder})
    reply.raise_for_status()


def score(server, batch, encoder, **options):
    options["encoder"] = encoder
    return server.http.post("/score", content=as_npz(**batch), headers=NPZ, params=options).json()


def firing(prometheus, encoder):
    return {
        alert["alertname"]
        for alert in prometheus.alerts()
        if alert.get("encoder") == encoder and alert["state"] == "firing"
    }


@pytest.fixture(scope="module")
def stack(tmp_path_factory):
    folder, models = tmp_path_factory.mktemp("stack"), ROOT / "models"
    with (
        run_prometheus(folder / "prometheus") as prometheus,
        serve(folder, "--models", models, "--probes", models / "probes.toml") as server,
    ):
        prometheus.watch(server)
        wait_until(lambda: server.metric("embedgauge_probe_success"), "the probe")
        yield server, prometheus


def test_healthy_batches_and_the_example_probe_raise_nothing(stack):
    server, prometheus = stack
    set_baseline(server, "healthy")
    for seed in range(1, 6):
        assert score(server, clusters(seed), "healthy")["verdict"]["status"] == "ok"
    prometheus.catch_up()
    assert prometheus.query('embedgauge_degraded{encoder="healthy"} == 0')
    assert not [a for a in prometheus.alerts() if a.get("encoder") in ("healthy", "wine", None)]


def test_each_fault_fires_its_alerts_and_no_other(stack):
    server, prometheus = stack
    for encoder, (batch, _) in FAULTS.items():
        set_baseline(server, encoder)
        score(server, batch, encoder)
    prometheus.catch_up()
    assert {encoder: firing(prometheus, encoder) for encoder in FAULTS} == {
        encoder: alerts for encoder, (_, alerts) in FAULTS.items()
    }


def test_a_degraded_batch_between_two_scrapes_is_not_lost(stack):
    server, prometheus = stack
    with prometheus.paused():
        set_baseline(server, "blip")
        score(server, MIXED_UP, "blip")
        score(server, HEALTHY, "blip")
    prometheus.catch_up()
    assert prometheus.query('max_over_time(embedgauge_degraded{encoder="blip"}[1h]) == 0')
    assert "EmbedgaugeQualityDegraded" in firing(prometheus, "blip")


def test_a_restart_at_another_address_never_clears_an_alert(tmp_path):
    def active_since():
        (alert,) = [
            alert
            for alert in prometheus.api("alerts")["alerts"]
            if alert["labels"]["alertname"] == "EmbedgaugeQualityDegraded"
        ]
        return alert["activeAt"]

    with run_prometheus(tmp_path / "prometheus") as prometheus:
        with serve(tmp_path) as server:
            prometheus.watch(server)
            set_baseline(server, "search")
            score(server, MIXED_UP, "search")
            prometheus.catch_up()
            since = active_since()
            server.process.kill()
        prometheus.catch_up(up=0)
        assert not prometheus.query("embedgauge_degraded")
        assert active_since() == since
        with serve(tmp_path, wait_for="/healthz") as server:
            prometheus.watch(server)
            prometheus.catch_up()
            assert prometheus.query("embedgauge_degraded == 1")
            assert prometheus.query("embedgauge_last_degraded_timestamp_seconds")
            assert active_since() == since


def interpolate(query, **variables):
    """As Grafana does for the `regex` format. The instance is All, which it leaves unescaped."""
    patterns = {
        name: re.sub(r"[\\^$*+?.()|[\]{}/]", r"\\\g<0>", value) for name, value in variables.items()
    } | {"instance": ".*"}
    query = query.replace("$__rate_interval", "5m")
    assert "$" not in re.sub(r"`\$\{\w+:regex\}`", "", query), "a variable outside a raw string"
    return re.sub(r"\$\{(\w+):regex\}", lambda match: patterns[match[1]], query)


def targets():
    for dashboard in dashboards():
        for panel in panels(dashboard):
            for target in panel["targets"]:
                yield panel["title"], target


def values_of(prometheus, target, **variables):
    query, now = interpolate(target["expr"], **variables), time.time()
    if target["instant"]:
        return [value for _, value in prometheus.query(query)]
    found = prometheus.api("query_range", query=query, start=now - 60, end=now, step=1)["result"]
    return [float(value) for series in found for _, value in series["values"]]


@pytest.fixture(scope="module")
def busy(stack):
    """Prometheus after every kind of batch, with scrapes between them so that there are rates."""
    server, prometheus = stack
    for encoder in [*AWKWARD_NAMES, "unlabelled", "broken"]:
        set_baseline(server, encoder)
    for batch, _ in FAULTS.values():
        score(server, batch, "broken")
    score(server, {"embeddings": HEALTHY["embeddings"]}, "unlabelled")
    score(server, HEALTHY, "back`tick")
    partitioned = HEALTHY | {"features": np.stack([HEALTHY["embeddings"]] * 2, axis=1)}
    del partitioned["embeddings"]
    for _ in range(2):
        for encoder in AWKWARD_NAMES:
            score(server, partitioned, encoder, scores="all", version="1")
            score(server, HEALTHY, encoder)
            score(server, MIXED_UP, encoder, version="2")
        prometheus.catch_up()
    return prometheus


@pytest.mark.parametrize("encoder", AWKWARD_NAMES)
def test_every_dashboard_query_returns_data(busy, encoder):
    for title, target in targets():
        choice = {"encoder": encoder, "dataset": "default"}
        if title.startswith("map_at_r"):  # Only a probe gives it a band.
            choice = {"encoder": "wine", "dataset": "held-out"}
        assert np.isfinite(values_of(busy, target, **choice)).any(), (title, target["expr"])


def test_the_fleet_table_tells_the_verdicts_apart(busy):
    (fleet, *_) = panels(dashboards()[0])
    columns = fleet["transformations"][-1]["options"]["renameByName"]
    (target,) = [t for t in fleet["targets"] if columns[f"Value #{t['refId']}"] == "Verdict"]
    (style,) = [
        o for o in fleet["fieldConfig"]["overrides"] if o["matcher"]["options"] == "Verdict"
    ]
    words = style["properties"][0]["value"][0]["options"]
    shown = {
        (labels["encoder"], labels["version"]): words[f"{value:g}"]["text"]
        for labels, value in busy.query(target["expr"])
    }
    assert shown[AWKWARD_NAMES[0], "(none)"] == "ok"
    assert shown[AWKWARD_NAMES[0], "2"] == "degraded"
    assert shown["unlabelled", "(none)"] == "inconclusive"
    assert shown["back`tick", "(none)"] == "no baseline"


def test_the_pickers_offer_every_name_that_can_be_quoted(busy):
    offered = {}
    for dashboard in dashboards():
        for variable in dashboard["templating"]["list"][1:]:
            query = interpolate(variable["query"], encoder=AWKWARD_NAMES[1])
            selector, label = re.fullmatch(r"label_values\((.+), (\w+)\)", query).groups()
            offered[variable["name"]] = busy.api(f"label/{label}/values", **{"match[]": selector})
    assert set(AWKWARD_NAMES) <= set(offered["encoder"])
    assert "back`tick" not in offered["encoder"]
    assert offered["dataset"] == ["default"]
    assert len(offered["instance"]) == 1


def test_rules_and_dashboards_name_only_metrics_that_exist(busy):
    """A misspelt name is no error to Prometheus, and may hide on one side of an `or`."""
    queries = [rule["expr"] for rule in rules()] + [target["expr"] for _, target in targets()]
    used = set(re.findall(r"embedgauge[_:][\w:]+", " ".join(queries)))
    assert used - set(busy.api("label/__name__/values")) == {"embedgauge_gpu_memory_bytes"}
