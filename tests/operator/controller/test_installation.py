"""The CRDs, the chart and the kustomization, as the API server takes them."""

import json
import shutil
import tomllib
from pathlib import Path

import pytest
import yaml

from lakestream_operator.plan.workloads.naming import APIS
from lakestream_operator.resources import KINDS
from tests.support.kubernetes import CHART, SYSTEM, as_list, namespace, run
from tests.support.manifests import ROOT
from tests.support.programs import program


def documents(text):
    return list(filter(None, yaml.load_all(text, yaml.CSafeLoader)))


def test_every_example_passes_a_server_side_dry_run(plane):
    """Apart from the kinds of other operators, whose CRDs are not here."""
    known = {*APIS, "Namespace", "HorizontalPodAutoscaler"}
    files = [*(ROOT / "examples").rglob("*.yaml"), *(ROOT / "kind").glob("*.yaml")]
    bodies = [b for file in files for b in documents(file.read_text()) if b.get("kind") in known]
    assert {body["kind"] for body in bodies} >= set(KINDS)
    spaces = {body["metadata"].get("namespace", "default") for body in bodies}
    plane.kubectl("apply", "--server-side", "-f", "-", input=as_list(*map(namespace, spaces)))
    flags = ("--server-side", "--dry-run=server", "--validate=strict", "--field-manager=example")
    plane.kubectl("apply", *flags, "-f", "-", input=as_list(*bodies))


def test_kubectl_knows_the_category_the_short_names_and_the_fields(plane):
    served = plane.served()
    assert {each["kind"] for each in served if "lakestream" in each["categories"]} == set(KINDS)
    assert all(each["shortNames"] for each in served)
    assert "May only grow" in plane.kubectl("explain", "lss.spec.partitions").stdout


def test_the_kustomization_fits_a_client_side_apply_and_installs_what_the_chart_does(plane):
    built = documents(plane.kubectl("kustomize", ROOT).stdout)
    assert max(len(json.dumps(body)) for body in built) < 262_144 / 2
    chart = documents(plane.helm("template", CHART, "--namespace", SYSTEM).stdout)
    for body in chart:
        body["metadata"].pop("annotations", None)

    def by_name(bodies):
        return {(b["kind"], b["metadata"]["name"]): b for b in bodies if b["kind"] != "Namespace"}

    assert by_name(built) == by_name(chart), "run make manifests"
    plane.kubectl("apply", "--dry-run=server", "-k", ROOT)


def test_an_overlay_changes_the_image_of_the_operator_and_of_its_clusters(plane, tmp_path):
    for name in ("crds", "deploy"):
        shutil.copytree(ROOT / name, tmp_path / "base" / name)
    shutil.copy(ROOT / "kustomization.yaml", tmp_path / "base")
    images = [{"name": "lakestream", "newName": "mine/lakestream", "newTag": "7"}]
    (tmp_path / "kustomization.yaml").write_text(
        json.dumps({"resources": ["base"], "images": images})
    )
    built = documents(plane.kubectl("kustomize", tmp_path).stdout)
    (deployment,) = (body for body in built if body["kind"] == "Deployment")
    (container,) = deployment["spec"]["template"]["spec"]["containers"]
    assert container["image"] == container["env"][0]["value"] == "mine/lakestream:7"


def test_helm_upgrades_the_crds_and_keeps_them_on_uninstall(plane, tmp_path):
    """On a copy of the chart with one CRD of another group, so that other tests keep theirs."""
    chart = shutil.copytree(CHART, tmp_path / "chart")
    *others, crd = sorted((chart / "files/crds").iterdir())
    for other in others:
        other.unlink()
    crd.write_text(crd.read_text().replace("lakestream.io", "copy.example.com"))
    release = ("copy", "--namespace", "copy")
    plane.helm("install", *release, chart, "--create-namespace")
    crd.write_text(crd.read_text().replace("    - lakestream\n", "    - upgraded\n"))
    plane.helm("upgrade", *release, chart)
    plane.helm("uninstall", *release)
    kept = plane.kubectl("get", "crd", "tablecatalogs.copy.example.com", "-o", "json").stdout
    assert json.loads(kept)["spec"]["names"]["categories"] == ["upgraded"]


def test_a_copy_of_the_chart_without_links_has_the_crds_and_one_without_crds_fails(plane, tmp_path):
    """Flux packs only the regular files of a GitRepository."""

    def links(folder, names):
        return [name for name in names if Path(folder, name).is_symlink()]

    chart = shutil.copytree(CHART, tmp_path / "chart", ignore=links)
    rendered = documents(plane.helm("template", chart).stdout)
    definitions = [body for body in rendered if body["kind"] == "CustomResourceDefinition"]
    assert {body["spec"]["names"]["kind"] for body in definitions} == set(KINDS)

    shutil.rmtree(chart / "files")
    refused = plane.helm("template", chart, check=False)
    assert refused.returncode and "no CRDs under files/crds" in refused.stderr
    plane.helm("template", chart, "--set", "crds.install=false")


def test_the_operators_pod_names_no_user_unless_it_is_given_one(plane):
    def context(*values):
        rendered = plane.helm("template", CHART, "-s", "templates/deployment.yaml", *values).stdout
        return yaml.safe_load(rendered)["spec"]["template"]["spec"]["securityContext"]

    assert context() == {"runAsNonRoot": True, "seccompProfile": {"type": "RuntimeDefault"}}
    assert context("--set", "podSecurityContext.runAsUser=1234") == {"runAsUser": 1234}


def test_the_values_schema_refuses_a_misspelt_value(plane):
    refused = plane.helm("template", CHART, "--set", "replica=1", check=False)
    assert refused.returncode and "'replica' not allowed" in refused.stderr


def test_the_chart_has_the_version_of_the_package():
    chart = yaml.safe_load((CHART / "Chart.yaml").read_text())
    project = tomllib.loads((ROOT / "pyproject.toml").read_text())["project"]
    assert chart["appVersion"] == chart["version"] == project["version"]


@pytest.mark.parametrize(
    ("spec", "status", "expected"),
    [
        ("{}", "nil", "Progressing"),
        ("{}", "{observedGeneration = -1}", "Progressing"),
        ("{}", "{observedGeneration = 1, conditions = {ready('True')}}", "Progressing"),
        ("{}", "{observedGeneration = 2, conditions = {ready('True')}}", "Healthy"),
        ("{}", "{observedGeneration = 2, conditions = {ready('False')}}", "Progressing"),
        ("{}", "{observedGeneration = 2, conditions = {ready('False'), stalled}}", "Degraded"),
        ("{suspend = true}", "nil", "Suspended"),
    ],
)
def test_the_health_check_for_argo_cd(spec, status, expected):
    checks = yaml.safe_load((CHART / "argocd-health.yaml").read_text())["data"]
    assert {name.rpartition("_")[2] for name in checks} == set(KINDS)
    (check,) = set(checks.values())
    script = f"""
        local function ready(status) return {{type = "Ready", status = status}} end
        local stalled = {{type = "Stalled", status = "True"}}
        obj = {{metadata = {{generation = 2}}, spec = {spec}, status = {status}}}
        print((function() {check} end)().status)
    """
    assert run(program("lua"), "-", input=script).stdout.strip() == expected
