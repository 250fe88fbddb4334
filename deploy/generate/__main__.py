"""Writes each generated file."""

import json
import textwrap
from pathlib import Path

from grafana_foundation_sdk.builders.dashboard import Dashboard
from grafana_foundation_sdk.cog.encoder import JSONEncoder

from deploy.generate.health import service_health
from deploy.generate.quality import encoder_quality

DEPLOY = Path(__file__).parents[1]

# The SDK writes defaults for these, which Grafana's schema does not have.
_OBSOLETE = {"auto", "auto_count", "auto_min", "footer"}

_PROMETHEUS_RULE = """\
# Generated from deploy/prometheus/rules.yml by `make dashboards`. For the Prometheus Operator.
apiVersion: monitoring.coreos.com/v1
kind: PrometheusRule
metadata:
  name: embedgauge
  labels:
    app.kubernetes.io/name: embedgauge
spec:
"""


def generated_files() -> dict[Path, str]:
    rules = (DEPLOY / "prometheus/rules.yml").read_text(encoding="utf-8")
    groups = rules[rules.index("groups:") :]
    return {
        DEPLOY / "grafana/dashboards/encoder-quality.json": _as_json(encoder_quality()),
        DEPLOY / "grafana/dashboards/service-health.json": _as_json(service_health()),
        DEPLOY / "kubernetes/rules.yaml": _PROMETHEUS_RULE + textwrap.indent(groups, "  "),
    }


def _as_json(dashboard: Dashboard) -> str:
    text = json.dumps(dashboard.build(), cls=JSONEncoder)
    return json.dumps(json.loads(text, object_hook=_known), indent=2, sort_keys=True) + "\n"


def _known(fields: dict[str, object]) -> dict[str, object]:
    return {name: value for name, value in fields.items() if name not in _OBSOLETE}


if __name__ == "__main__":
    for path, text in generated_files().items():
        path.write_text(text, encoding="utf-8")
