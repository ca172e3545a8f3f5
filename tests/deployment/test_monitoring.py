"""The Prometheus alerts, scrape configuration and dashboard queries, validated with promtool."""

import json
import re

import pytest
import yaml
from prometheus_client import generate_latest

from cytoserve.serving.metrics import Metrics
from tests.support.processes import PROJECT_ROOT, find_program, run_program

MONITORING_DIRECTORY = PROJECT_ROOT / "serving" / "monitoring"
ALERTS_PATH = MONITORING_DIRECTORY / "alerts.yaml"
ALERT_RULES = {rule["alert"]: rule for rule in yaml.safe_load(ALERTS_PATH.read_text())["groups"][0]["rules"]}
DASHBOARD_QUERIES = [
    target["expr"].replace("$__rate_interval", "1m")
    for panel in json.loads((MONITORING_DIRECTORY / "dashboard.json").read_text())["panels"]
    for target in panel["targets"]
]

MODEL_LABELS = 'instance="a",model="aml",version="1"'
HEALTHY_SERIES = {
    'up{job="cytoserve"}': "1+0x60",
    'cytoserve_requests_total{outcome="ok"}': "0+100x60",
    'cytoserve_requests_total{outcome="bad_fcs"}': "0+20x60",
    'cytoserve_requests_total{outcome="busy"}': "0+1x60",
    'cytoserve_requests_total{outcome="audit_failed"}': "0+0x60",
    'cytoserve_requests_total{outcome="internal_error"}': "0+0x60",
    "cytoserve_registry_up": "1+0x60",
    "cytoserve_stale_references": "0+0x60",
    f'cytoserve_predictions_total{{{MODEL_LABELS},label="aml"}}': "0+100x60",
    f"cytoserve_cells_total{{{MODEL_LABELS}}}": "0+100x60",
    f"cytoserve_reviews_total{{{MODEL_LABELS}}}": "0+5x60",
    f'cytoserve_marker_drift{{{MODEL_LABELS},marker="CD3"}}': "0.3+0x60",
    f'cytoserve_shadows_total{{{MODEL_LABELS},outcome="agreed"}}': "0+100x60",
    f'cytoserve_shadows_total{{{MODEL_LABELS},outcome="disagreed"}}': "0+2x60",
}
ALERT_TRIGGERS = {
    "CytoserveDown": ("up{", "0+0x60"),
    "CytoserveAuditFailing": ("audit_failed", "0+1x60"),
    "CytoserveErrors": ("internal_error", "0+5x60"),
    "CytoserveOverloaded": ("busy", "0+20x60"),
    "CytoserveRegistryDown": ("registry_up", "0+0x60"),
    "CytoserveBrokenVersion": ("stale", "1+0x60"),
    "CytoserveManyReviews": ("reviews", "0+40x60"),
    "CytoserveMarkerDrift": ("drift", "-1.5+0x60"),
    "CytoserveChallengerDisagrees": ("disagreed", "0+20x60"),
}
"""For each alert, a substring of the series to override, and the values that must trigger it."""


@pytest.fixture
def promtool():
    return find_program("promtool")


def build_rule_test(series_values, expected_alerts):
    """Return a promtool test which asserts that exactly `expected_alerts` are firing after 50 minutes."""
    return {
        "interval": "1m",
        "input_series": [{"series": name, "values": values} for name, values in series_values.items()],
        "promql_expr_test": [
            {
                "expr": 'count by (alertname) (ALERTS{alertstate="firing"})',
                "eval_time": "50m",
                "exp_samples": [{"labels": f'{{alertname="{alert}"}}', "value": 1} for alert in expected_alerts],
            }
        ],
    }


def test_each_alert_fires_only_on_its_trigger(promtool, tmp_path):
    assert ALERT_TRIGGERS.keys() == ALERT_RULES.keys()
    rule_tests = [build_rule_test(HEALTHY_SERIES, [])]
    for alert, (substring, values) in ALERT_TRIGGERS.items():
        overrides = {name: values for name in HEALTHY_SERIES if substring in name}
        rule_tests.append(build_rule_test(HEALTHY_SERIES | overrides, [alert]))
    test_path = tmp_path / "test.yaml"
    test_path.write_text(json.dumps({"rule_files": [str(ALERTS_PATH)], "tests": rule_tests}))
    run_program(promtool, "test", "rules", test_path)


def test_promtool_accepts_scrape_config_and_dashboard_queries(promtool, tmp_path):
    run_program(promtool, "check", "config", "--syntax-only", MONITORING_DIRECTORY / "prometheus.yaml")
    rules = [{"record": f"panel:{index}", "expr": query} for index, query in enumerate(DASHBOARD_QUERIES)]
    rules_path = tmp_path / "panels.yaml"
    rules_path.write_text(json.dumps({"groups": [{"name": "panels", "rules": rules}]}))
    run_program(promtool, "check", "rules", rules_path)


def test_alerts_and_panels_use_only_exported_metrics():
    expressions = [*DASHBOARD_QUERIES, *(rule["expr"] for rule in ALERT_RULES.values())]
    queried_metrics = set(re.findall(r"cytoserve_\w+", " ".join(expressions)))
    exported_metrics = set(re.findall(r"# TYPE (\w+)", generate_latest(Metrics().registry).decode()))
    assert len(queried_metrics) > 10
    assert {name.removesuffix("_bucket") for name in queried_metrics} <= exported_metrics
