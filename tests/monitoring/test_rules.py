"""The alerts and the dashboard, against promtool and the manual."""

import json
import re
import shutil
import subprocess
from pathlib import Path

import yaml

from lakestream_operator.manifests.load import read_manifests
from lakestream_operator.plan.workloads.naming import part
from lakestream_operator.plan.workloads.network import pod_monitor
from tests.support import monitoring
from tests.support.manifests import ROOT
from tests.support.manual import blocks
from tests.support.monitoring import ALERTS, MANUAL, promtool
from tests.support.programs import program

CASES = Path(__file__).with_name("alert-cases.yaml")
PLATFORM = ROOT / "examples/production/platform"


def production_cluster():
    (cluster,) = read_manifests([PLATFORM / "cluster.yaml"]).resources.values()
    return cluster


def test_every_alert_fires_when_it_should_and_only_then(tmp_path):
    (command,) = re.findall(r"^sed .*", MANUAL, re.M)
    (tmp_path / "monitoring").symlink_to(ROOT / "monitoring")
    subprocess.run(f"RUNBOOK=docs/monitoring.md; {command}", shell=True, cwd=tmp_path, check=True)
    promtool("check", "rules", "--lint-fatal", tmp_path / "rules.yaml")
    promtool("test", "rules", shutil.copy(CASES, tmp_path))
    cases = yaml.safe_load(CASES.read_text())["tests"]
    checks = [check for case in cases for check in case["alert_rule_test"]]
    assert {(check["alertname"], "exp_alerts" in check) for check in checks} == {
        (alert["alert"], firing) for alert in ALERTS for firing in (True, False)
    }


def test_every_alert_links_to_its_runbook_entry():
    headings = re.findall(r"^### (.*)\n\n(Critical)?", MANUAL.partition("## Runbook")[2], re.M)
    assert [
        (name, f"docs/monitoring.md#{name.lower()}", critical.lower() or "warning")
        for name, critical in headings
    ] == [(a["alert"], a["annotations"]["runbook_url"], a["labels"]["severity"]) for a in ALERTS]


def test_every_query_parses(tmp_path):
    rules = [
        {"record": f"query:{number}", "expr": query.expression}
        for number, query in enumerate(monitoring.queries())
    ]
    (file := tmp_path / "rules.yaml").write_text(
        json.dumps({"groups": [{"name": "queries", "rules": rules}]})
    )
    assert f"{len(rules)} rules found" in promtool("check", "rules", file)


def test_queries_use_only_the_metrics_and_labels_that_the_manual_lists():
    """test_exported.py and operator/test_metrics.py hold the manual to what is exported."""
    metrics = monitoring.documented()
    copied = pod_monitor(production_cluster())["spec"]["podTargetLabels"]
    for query in monitoring.queries():
        selected = list(monitoring.selectors(query.expression))
        assert selected, query
        known = set()
        for series, matchers in selected:
            labels = {"namespace", "pod", "instance"}
            if not series.startswith("lakestream_operator_"):
                labels |= {re.sub(r"\W", "_", label) for label in copied}
            if series.startswith("lakestream_"):
                metric = metrics[family := monitoring.family_of(series)]
                assert (family != series) == (metric.type == "histogram"), query
                labels |= metric.labels | ({"le"} if series.endswith("_bucket") else set())
            assert {label for label, _ in matchers} <= labels, query
            known |= labels
        clauses = re.findall(r"\b(?:by|on) \((.*?)\)", query.expression)
        grouped = set(re.findall(r"\w+", " ".join(clauses)))
        assert grouped <= known, query
        assert set(re.findall(r"(?:\$labels\.|{{)(\w+)", query.caption)) <= grouped, query


def test_the_kustomization_gives_the_rule_and_the_dashboard():
    command = [program("kubectl"), "kustomize", ROOT / "monitoring"]
    built = {body["kind"]: body for body in yaml.safe_load_all(subprocess.check_output(command))}
    assert built.keys() == {"ConfigMap", "PrometheusRule"}
    assert built["PrometheusRule"]["spec"] == monitoring.RULE["spec"]
    assert json.loads(built["ConfigMap"]["data"]["lakestream.json"]) == monitoring.DASHBOARD


def test_the_manuals_overlay_makes_every_runbook_url_a_link(tmp_path):
    (overlay,) = blocks(ROOT / "docs/monitoring.md", "yaml")
    (tmp_path / "lakestream-operator").symlink_to(ROOT)
    (folder := tmp_path / "overlay").mkdir()
    (folder / "kustomization.yaml").write_text(overlay)
    built = subprocess.check_output([program("kubectl"), "kustomize", folder], text=True)
    page = yaml.safe_load(overlay)["commonAnnotations"]["runbook"]
    links = [f"{page}#{alert['alert'].lower()}" for alert in ALERTS]
    assert re.findall(r"runbook_url: (.*)", built) == links


def test_the_example_autoscalers_aim_at_the_clusters_workloads():
    cluster = production_cluster()
    compactors = part(cluster, "compactor")
    scalers = yaml.safe_load_all((PLATFORM / "autoscalers.yaml").read_text())
    targets = [(each["metadata"]["namespace"], each["spec"]["scaleTargetRef"]) for each in scalers]
    assert [(target["kind"], namespace, target["name"]) for namespace, target in targets] == [
        (key.kind, key.namespace, key.name) for key in (cluster.key, compactors)
    ]
    assert monitoring.SCALER["spec"]["scaleTargetRef"] == {"name": compactors.name}
