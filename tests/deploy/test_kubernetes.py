import copy
import json
import re
from pathlib import Path

import kubernetes_validate
import pytest
import yaml

from embedgauge.server.settings import Settings
from tests.support.deploy import DEPLOY, ROOT, type_errors

MANIFESTS = {
    manifest["kind"]: manifest
    for path in (DEPLOY / "kubernetes").iterdir()
    for manifest in yaml.safe_load_all(path.read_text())
}
OPERATOR_KINDS = ("PrometheusRule", "ServiceMonitor")
KUBERNETES = "1.34"

TEMPLATE = MANIFESTS["Deployment"]["spec"]["template"]
POD = TEMPLATE["spec"]
(CONTAINER,) = POD["containers"]
DOCKERFILE = (ROOT / "Dockerfile").read_text()
IMAGE = Settings.load({}, dict(re.findall(r"(EMBEDGAUGE_\w+)=(\S+)", DOCKERFILE)))


@pytest.mark.parametrize("kind", sorted(MANIFESTS.keys() - OPERATOR_KINDS))
def test_a_built_in_kind_fits_its_schema_and_a_slip_would_not(kind):
    kubernetes_validate.validate(MANIFESTS[kind], KUBERNETES, strict=True)
    slipped = copy.deepcopy(MANIFESTS[kind])
    slipped["spec"]["selectors"] = {}
    with pytest.raises(kubernetes_validate.ValidationError):
        kubernetes_validate.validate(slipped, KUBERNETES, strict=True)


def test_the_operators_kinds_fit_their_types_and_a_slip_would_not(tmp_path):
    module = "@kubernetes-models/prometheus-operator/monitoring.coreos.com/v1"
    values = {kind: (f"operator.I{kind}", MANIFESTS[kind]) for kind in OPERATOR_KINDS}
    slipped = copy.deepcopy(MANIFESTS["ServiceMonitor"])
    slipped["spec"]["endpoints"][0]["portName"] = "http"
    values["slipped"] = "operator.IServiceMonitor", slipped

    errors = type_errors(tmp_path, f'import type * as operator from "{module}";', values)

    assert errors.keys() == {"slipped"}, errors


def test_the_monitor_reaches_the_service_and_the_service_the_container():
    service, monitor = MANIFESTS["Service"], MANIFESTS["ServiceMonitor"]["spec"]
    (endpoint,), (port,) = monitor["endpoints"], service["spec"]["ports"]
    assert monitor["selector"]["matchLabels"].items() <= service["metadata"]["labels"].items()
    assert service["metadata"]["labels"][monitor["jobLabel"]] == "embedgauge"
    assert endpoint["port"] == port["name"]
    assert service["spec"]["selector"] == TEMPLATE["metadata"]["labels"]
    assert CONTAINER["ports"] == [{"name": port["targetPort"], "containerPort": IMAGE.port}]
    assert POD["enableServiceLinks"] is False


def test_the_probes_ask_for_routes_that_exist():
    routes = json.loads((ROOT / "openapi/openapi.json").read_text(encoding="utf-8"))["paths"]
    for probe in ("startupProbe", "livenessProbe", "readinessProbe"):
        assert "get" in routes[CONTAINER[probe]["httpGet"]["path"]]


def test_one_server_at_a_time_keeps_the_images_state_on_the_claim():
    spec = MANIFESTS["Deployment"]["spec"]
    assert (spec["replicas"], spec["strategy"]) == (1, {"type": "Recreate"})
    (mount,) = [m for m in CONTAINER["volumeMounts"] if Path(m["mountPath"]) in IMAGE.state.parents]
    (volume,) = [volume for volume in POD["volumes"] if volume["name"] == mount["name"]]
    claim = MANIFESTS["PersistentVolumeClaim"]["metadata"]["name"]
    assert volume["persistentVolumeClaim"] == {"claimName": claim}
    assert f"VOLUME {mount['mountPath']}\n" in DOCKERFILE


def test_the_pod_runs_as_the_images_user_and_has_time_to_drain():
    security = POD["securityContext"]
    assert security["runAsNonRoot"]
    assert f"USER {security['runAsUser']}:{security['fsGroup']}\n" in DOCKERFILE
    assert POD["terminationGracePeriodSeconds"] >= IMAGE.drain_timeout + 10
