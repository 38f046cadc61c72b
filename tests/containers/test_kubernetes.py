"""The Kubernetes manifest, against Kubernetes' own schemas. No cluster is used."""

from pathlib import Path

import kubernetes_validate
import pytest
import yaml

ROOT = Path(__file__).parents[2]
RESOURCES = list(yaml.safe_load_all((ROOT / "deploy/kubernetes.yaml").read_text()))
POD = RESOURCES[0]["spec"]["template"]["spec"]
[WORKER] = POD["containers"]
ENVIRONMENT = {entry["name"]: entry["value"] for entry in WORKER["env"]}


@pytest.mark.parametrize("version", ["1.30", "1.37"])
@pytest.mark.parametrize("resource", RESOURCES, ids=lambda resource: resource["kind"])
def test_the_manifest_fits_the_strict_schema(resource, version):
    assert kubernetes_validate.validate(resource, version, strict=True) == version
    with pytest.raises(kubernetes_validate.ValidationError):
        kubernetes_validate.validate(resource | {"spec": resource["spec"] | {"replica": 1}}, version, strict=True)


def test_a_worker_has_time_to_drain_and_its_probes_reach_its_health_port():
    assert POD["terminationGracePeriodSeconds"] > int(ENVIRONMENT["PERDURE_DRAIN_SECONDS"])
    ports = {port["name"]: port["containerPort"] for port in WORKER["ports"]}
    probed_ports = {ports[WORKER[f"{kind}Probe"]["httpGet"]["port"]] for kind in ("startup", "liveness", "readiness")}
    assert probed_ports == {int(ENVIRONMENT["PERDURE_HEALTH_PORT"])}


@pytest.mark.parametrize("variable", ["PERDURE_CACHE", "HF_HOME"])
def test_downloads_go_to_a_writable_volume(variable):
    writable_paths = [mount["mountPath"] for mount in WORKER["volumeMounts"] if not mount.get("readOnly")]
    assert any(Path(ENVIRONMENT[variable]).is_relative_to(path) for path in writable_paths)
