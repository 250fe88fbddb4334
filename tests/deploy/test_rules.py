import re

import yaml

from tests.support.deploy import DEPLOY, ROOT, program, rules, run

CASES = DEPLOY / "prometheus/rules.test.yml"
ALERTS = {rule["alert"]: rule for rule in rules() if "alert" in rule}


def test_the_configuration_and_its_rules_are_valid():
    report = run(program("promtool"), "check", "config", DEPLOY / "prometheus/prometheus.yml")
    assert f"{len(rules())} rules found" in report


def test_the_cases_pass():
    assert "SUCCESS" in run(program("promtool"), "test", "rules", CASES)


def test_each_alert_has_a_case_that_fires_and_one_that_stays_quiet():
    outcomes = {
        (check["alertname"], bool(check["exp_alerts"]))
        for case in yaml.safe_load(CASES.read_text())["tests"]
        for check in case.get("alert_rule_test", [])
    }
    assert outcomes == {(name, fires) for name in ALERTS for fires in (True, False)}


def test_the_runbook_has_an_entry_for_each_alert_and_no_other():
    runbook = (ROOT / "docs/runbook.md").read_text(encoding="utf-8")
    entries = re.findall(r"^## (\w+)\n\n\*\*(\w+)\.\*\*", runbook, re.MULTILINE)
    assert [(name, severity.lower()) for name, severity in entries] == [
        (name, rule["labels"]["severity"]) for name, rule in ALERTS.items()
    ]
    for name, rule in ALERTS.items():
        assert rule["annotations"]["runbook"] == f"docs/runbook.md#{name.lower()}"
        assert rule["annotations"]["runbook_url"].endswith(f"/ui/runbook#{name.lower()}")
