"""`lakestream validate` checks all that can be known about manifests without a cluster."""

import json
from collections.abc import Iterator, Mapping
from pathlib import Path

from lakestream.cli.failure import Failure
from lakestream_operator.manifests.load import Finding, Manifests, read_manifests
from lakestream_operator.plan.conditions import Condition
from lakestream_operator.plan.dry_run import dry_run
from lakestream_operator.plan.workloads.network import missing_address
from lakestream_operator.resources import API_VERSION, Key, LakestreamCluster, Problem


def validate(paths: list[Path], namespace: str, *, as_json: bool) -> bool:
    """Prints the result, and returns whether the manifests are sound."""
    manifests = read_manifests(paths, namespace)
    if not manifests.resources and not manifests.findings:
        raise Failure(f"found no {API_VERSION} resources in {', '.join(map(str, paths))}")
    outcome = dry_run(manifests.resources.values())
    problems = dict(outcome.problems)
    for key, resource in manifests.resources.items():
        if isinstance(resource, LakestreamCluster) and (condition := missing_address(resource)):
            problems.setdefault(key, condition)
    findings = [*manifests.findings, *findings_of(manifests, problems)]
    findings.sort(key=lambda finding: (finding.file, finding.line))
    tables = sorted(outcome.tables.items())
    if as_json:
        result = {
            "valid": not findings,
            "resources": len(manifests.resources),
            "problems": [_as_json(finding) for finding in findings],
            "streams": [
                {"namespace": key.namespace, "name": key.name, "table": table}
                | ({"additionalTables": more} if (more := outcome.additional.get(key)) else {})
                for key, table in tables
            ],
        }
        print(json.dumps(result, indent=2))
    else:
        for key, table in tables:
            names = filter(None, (table, *outcome.additional.get(key, {}).values()))
            print(f"{key} -> {', '.join(names) or 'no table'}")
        for finding in findings:
            print(finding)
        print(f"{_count(len(manifests.resources), 'resource')}, {_count(len(findings), 'problem')}")
    return not findings


def findings_of(manifests: Manifests, problems: Mapping[Key, Condition]) -> Iterator[Finding]:
    """Places each condition's problems at the lines where the fields at fault were written."""
    for key, condition in problems.items():
        if source := manifests.sources.get(key):
            for problem in condition.problems or [Problem((), condition.message)]:
                yield source.finding(problem, key)


def _as_json(finding: Finding) -> dict[str, object]:
    return {
        "file": finding.file,
        "line": finding.line,
        **(finding.resource._asdict() if finding.resource else {}),
        "field": finding.problem.field,
        "message": finding.problem.message,
    }


def _count(number: int, noun: str) -> str:
    return f"{number or 'no'} {noun}{'' if number == 1 else 's'}"
