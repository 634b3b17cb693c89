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


def validate(
    paths: list[Path],
    namespace: str,
    *,
    as_json: bool,
    sample: Path | None = None,
    stream: str | None = None,
    table_name: str = "",
) -> bool:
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
    additional = {
        key: {each.policy_name: each.resolution.full_name for each in found if each.policy_name}
        for key, found in outcome.declared.items()
    }
    effects, lines = None, []
    if sample and not findings:
        from lakestream_operator.manifests.sample import effects_in, lines_of

        effects = effects_in(sample, outcome, stream, table_name)
        lines = [f"{n}: {line}" for n, each in enumerate(effects, 1) for line in lines_of(each)]
    if as_json:
        result = {
            "valid": not findings,
            "resources": len(manifests.resources),
            "problems": [finding_as_json(finding) for finding in findings],
            "streams": [
                {"namespace": key.namespace, "name": key.name, "table": table}
                | ({"additionalTables": additional[key]} if additional[key] else {})
                for key, table in tables
            ],
        }
        if effects is not None:
            result["sample"] = [effect._asdict() for effect in effects]
        print(json.dumps(result, indent=2))
    else:
        for key, table in tables:
            names = filter(None, (table, *additional[key].values()))
            print(f"{key} -> {', '.join(names) or 'no table'}")
        for line in (*findings, *lines):
            print(line)
        print(f"{_count(len(manifests.resources), 'resource')}, {_count(len(findings), 'problem')}")
    return not findings


def findings_of(manifests: Manifests, problems: Mapping[Key, Condition]) -> Iterator[Finding]:
    """Places each condition's problems at the lines where the fields at fault were written."""
    for key, condition in problems.items():
        if source := manifests.sources.get(key):
            for problem in condition.problems or [Problem((), condition.message)]:
                yield source.finding(problem, key)


def finding_as_json(finding: Finding) -> dict[str, object]:
    return {
        "file": finding.file,
        "line": finding.line,
        **(finding.resource._asdict() if finding.resource else {}),
        "field": finding.problem.field,
        "message": finding.problem.message,
    }


def _count(number: int, noun: str) -> str:
    return f"{number or 'no'} {noun}{'' if number == 1 else 's'}"
