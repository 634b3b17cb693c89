"""The metrics as the manual lists them, as queries use them, and as processes export them."""

import json
import re
import subprocess
from typing import NamedTuple

import yaml
from prometheus_client.parser import text_string_to_metric_families

from tests.support.manifests import ROOT
from tests.support.programs import system_program

MANUAL = (ROOT / "docs/monitoring.md").read_text()
RULE = yaml.safe_load((ROOT / "monitoring/alerts.yaml").read_text())
ALERTS = [alert for group in RULE["spec"]["groups"] for alert in group["rules"]]
DASHBOARD = json.loads((ROOT / "monitoring/dashboard.json").read_text())
SCALER = yaml.safe_load((ROOT / "monitoring/keda.yaml").read_text())


class Metric(NamedTuple):
    type: str
    labels: frozenset


class Query(NamedTuple):
    expression: str
    caption: str = ""


def documented(*headings):
    """The metrics under these headings of the manual, or all."""
    metrics = {}
    for section in MANUAL.split("\n### "):
        if not headings or section.partition("\n")[0] in headings:
            for name, kind, labels in re.findall(r"^\| `(\w+)` \| (\w+) \|(.*?)\|", section, re.M):
                metrics[f"lakestream_{name}"] = Metric(kind, frozenset(re.findall(r"\w+", labels)))
    return metrics


def queries():
    for alert in ALERTS:
        yield Query(alert["expr"], alert["annotations"]["summary"])
    for panel in DASHBOARD["panels"]:
        for target in panel.get("targets", ()):
            yield Query(target["expr"].replace("$__rate_interval", "1m"), target["legendFormat"])
    for variable in DASHBOARD["templating"]["list"]:
        if found := re.fullmatch(r"label_values\((.*), (\w+)\)", variable["query"]):
            yield Query(f"count by ({found[2]}) ({found[1]})")
    for trigger in SCALER["spec"]["triggers"]:
        yield Query(trigger["metadata"]["query"])


def selectors(expression):
    """Each series name in the expression, with the (label, pattern) pairs that it must match."""
    for name, inside in re.findall(r"\b((?:lakestream|process)_\w+)(\{.*?\})?", expression, re.S):
        yield name, re.findall(r'(\w+)(?:=~|!~|!=|=)"(.*?)"', inside)


def family_of(series):
    return re.sub(r"(?<=_seconds)_(bucket|count|sum)$", "", series)


def types_on(page):
    return dict(re.findall(r"^# TYPE (lakestream_\w+) (\w+)$", page, re.M))


def samples_on(page):
    return [sample for family in text_string_to_metric_families(page) for sample in family.samples]


def values_not_on(page, metrics):
    """The label values that queries ask of these metrics, and that the page does not have."""
    seen = {(each.name, *label) for each in samples_on(page) for label in each.labels.items()}
    return {
        value
        for query in queries()
        for name, matchers in selectors(query.expression)
        if (metric := metrics.get(family_of(name)))
        for label, pattern in matchers
        for value in pattern.split("|")
        if label in metric.labels and (name, label, value) not in seen
    }


def promtool(*arguments, **options):
    program = system_program("promtool")  # conda-forge's Prometheus lacks it.
    done = subprocess.run([program, *arguments], capture_output=True, text=True, **options)
    assert done.returncode == 0, done.stdout + done.stderr
    return done.stdout
