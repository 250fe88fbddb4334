"""The dashboard *Encoder quality*."""

from grafana_foundation_sdk.builders import common, dashboard, table, timeseries

from deploy.generate.panels import (
    Column,
    Panel,
    board,
    chosen,
    graph,
    listing,
    one_for_each,
    picker,
    settings,
)
from embedgauge.scores.table import SCORES

_UID = "embedgauge-quality"
_SERIES = "encoder, version, dataset"
_CHOSEN = f"{chosen('encoder')},{chosen('dataset')}"
_VERSION = "version {{version}}"
_VERDICTS = {1: ("ok", "green"), 2: ("inconclusive", "yellow"), 3: ("degraded", "red")}
_ALARM = {0: ("no", "green"), 1: ("yes", "red")}
_DIRECTIONS = {
    "lower": "lower is better",
    "higher": "higher is better",
    "neither": "steady is good",
}

# What verdicts test, then what probes compare by default.
_EVIDENCE = {
    "triplet_accuracy": SCORES["triplet_accuracy"].help,
    "shortlist_accuracy": "Chance that a positive is nearer than each of a few random negatives",
    "precision_at_1": SCORES["precision_at_1"].help,
    "map_at_r": f"{SCORES['map_at_r'].help}. Only probes give it a band",
}
_LOSSES = (
    "batch_hard_triplet_loss",
    "negative_only_triplet_loss",
    "supervised_vpcl_loss",
    "supervised_vpcl_gain",
)
_UNLABELLED = ("effective_rank", "uniformity", "mean_norm", "self_supervised_vpcl_loss")


def encoder_quality() -> dashboard.Dashboard:
    scored = "embedgauge_last_scored_timestamp_seconds"
    variables = [picker("encoder", scored), picker("dataset", scored, chosen("encoder"))]
    rows: dict[str, list[Panel]] = {
        "All encoders": [_fleet()],
        "The chosen encoder against its baseline": [*map(_band, _EVIDENCE), _versions()],
        "Losses: they move with batch size, and a fault can lower them": [*map(_score, _LOSSES)],
        "Batches": _batches(),
        "Scores that need no labels": [*map(_score, _UNLABELLED)],
        "All probes": _probes(),
    }
    return board("Encoder quality", _UID, variables, rows)


def _standing(matchers: str) -> list[Column]:
    """`embedgauge_degraded` outranks the status: an inconclusive batch does not clear it."""
    unsure = ",".join(filter(None, [matchers, 'status="inconclusive"']))
    verdict = (
        f"3 * (embedgauge_degraded{{{matchers}}} == 1)"
        f" or ignoring (status) 1 + embedgauge_verdict_status{{{unsure}}}"
        f" or ignoring (status) 0 * embedgauge_last_scored_timestamp_seconds{{{matchers}}}"
    )
    return [
        Column("Verdict", verdict, words=_VERDICTS | {0: ("no baseline", "text")}),
        Column("Moved", f"embedgauge_moved{{{matchers}}}", words=_ALARM),
        Column("Collapsed", f"embedgauge_collapsed{{{matchers}}}", words=_ALARM),
        Column("Rows", f"embedgauge_batch_rows{{{matchers}}}"),
        Column("Age", f"time() - embedgauge_last_scored_timestamp_seconds{{{matchers}}}", "s"),
    ]


def _fleet() -> table.Panel:
    latest = Column(
        "Latest version",
        "embedgauge:latest_version:info or 0 * embedgauge:last_scored:timestamp_seconds",
        words={0: ("no", "text"), 1: ("yes", "blue")},
    )
    last_degraded = "time() - embedgauge_last_degraded_timestamp_seconds"
    url = (
        f"/d/{_UID}?${{__url_time_range}}&${{datasource:queryparam}}"
        "&var-encoder=${__data.fields.encoder:percentencode}"
        "&var-dataset=${__data.fields.dataset:percentencode}"
    )
    return (
        listing(
            "Verdicts (green is good)",
            "The last batch of every version. Click an encoder to choose it.",
            _SERIES.split(", "),
            [latest, *_standing(""), Column("Since last degraded", last_degraded, "s")],
        )
        .sort_by([common.TableSortByFieldState().display_name("Verdict").desc(True)])
        .override_by_name("encoder", settings({"links": [{"title": "Choose", "url": url}]}))
    )


def _versions() -> table.Panel:
    scores = [
        Column("Triplet accuracy ↑", _evidence("observed", "triplet_accuracy")),
        Column("Expected", _evidence("expected", "triplet_accuracy")),
        *(
            Column(title, f'embedgauge_{score}{{{_CHOSEN},params="default"}}')
            for title, score in {
                "Precision at 1 ↑": "precision_at_1",
                "Triplet loss ↓": "batch_hard_triplet_loss",
                "VPCL loss ↓": "supervised_vpcl_loss",
                "VPCL gain ↑": "supervised_vpcl_gain",
            }.items()
        ),
    ]
    return listing(
        "Versions side by side (the arrows point to better)",
        "The last batch of each version, at default options. Only batches of like size compare.",
        ["dataset", "version"],
        [*_standing(_CHOSEN), *scores],
    )


def _evidence(part: str, score: str) -> str:
    return f'embedgauge_evidence_{part}{{{_CHOSEN},score="{score}"}}'


def _band(score: str) -> timeseries.Panel:
    latest = f"and on ({_SERIES}) embedgauge:latest_version:info"
    band = {part: f"max({_evidence(part, score)} {latest})" for part in ("low", "expected", "high")}
    grey = _coloured("gray")
    edge = grey | {"custom.lineWidth": 0, "custom.showPoints": "never"}
    fill = {"custom.fillBelowTo": "low", "custom.fillOpacity": 20}
    dashed = {"custom.lineStyle": {"fill": "dash", "dash": [6, 6]}, "custom.showPoints": "never"}
    return (
        graph(
            f"{score} (higher is better)",
            f"{_EVIDENCE[score]}. The band is what the latest version's last batch should score.",
            {_VERSION: one_for_each(["version"], _evidence("observed", score))} | band,
            width=6,
        )
        .no_value("No verdict has tested this score")
        .override_by_name("low", settings(edge))
        .override_by_name("expected", settings(grey | dashed))
        .override_by_name("high", settings(edge | fill))
    )


def _score(name: str) -> timeseries.Panel:
    score, legend = SCORES[name], _VERSION + ", {{params}}"
    mean = f'embedgauge:score:mean1h{{{_CHOSEN},score="{name}"}}'
    lines = {
        legend: one_for_each(["version", "params"], f"embedgauge_{name}{{{_CHOSEN}}}"),
        f"{legend}, hourly mean": one_for_each(["version", "params"], mean),
    }
    title = f"{name} ({_DIRECTIONS[score.better]})"
    return graph(title, f"{score.help}.", lines, width=6).no_value("No batch had this score")


def _batches() -> list[Panel]:
    age = one_for_each(
        ["version"], f"time() - embedgauge_last_scored_timestamp_seconds{{{_CHOSEN}}}"
    )
    sizes = {
        f"{_VERSION}, {axis}": one_for_each(["version"], f"embedgauge_batch_{axis}{{{_CHOSEN}}}")
        for axis in ("rows", "classes")
    }
    return [
        graph(
            "Batch size (steady is good)",
            "When this changes, the losses and the band change with it.",
            sizes,
        ),
        graph("Freshness (lower is better)", "Time since a batch.", {_VERSION: age}, unit="s"),
        _verdict_counts(),
    ]


def _verdict_counts() -> timeseries.Panel:
    panel = graph(
        "Verdicts in the past hour (only ok is good)",
        "Counts the batches between scrapes too.",
        {"{{status}}": f"sum by (status) (increase(embedgauge_verdicts_total{{{_CHOSEN}}}[1h]))"},
    )
    for status, colour in _VERDICTS.values():
        panel.override_by_name(status, settings(_coloured(colour)))
    return panel


def _coloured(colour: str) -> dict[str, object]:
    return {"color": {"mode": "fixed", "fixedColor": colour}}


def _probes() -> list[Panel]:
    outcome = {0: ("failed", "red"), 1: ("succeeded", "green")}
    failures = 'sum by (probe) (increase(embedgauge_probe_runs_total{outcome="failure"}[1h]))'
    return [
        listing(
            "Last runs (green is good)",
            "Whether each probe could embed its set. Its verdict is with all the others, above.",
            ["probe", "encoder", "dataset"],
            [
                Column("Run", "embedgauge_probe_success", words=outcome),
                Column("Set changed", "embedgauge_probe_set_changed", words=_ALARM),
                Column("Age", "time() - embedgauge_probe_last_run_timestamp_seconds", "s"),
                Column("Interval", "embedgauge_probe_interval_seconds", "s"),
            ],
        ),
        graph(
            "Duration (lower is better)",
            "From reading the set to the verdict.",
            {"{{probe}}": "max by (probe) (embedgauge_probe_duration_seconds)"},
            unit="s",
            width=12,
        ),
        graph(
            "Failures in the past hour (lower is better)",
            "GET /probes gives the reason for the last one.",
            {"{{probe}}": failures},
            width=12,
        ),
    ]
