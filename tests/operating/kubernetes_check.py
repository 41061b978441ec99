"""infra/kubernetes on a real API server, and its commands and probes outside containers.

`make test-kubernetes` runs these.
"""

import base64
import json
import subprocess
from pathlib import Path
from urllib.request import urlopen

import pytest
import yaml

from support.kubernetes import control_plane
from support.servers import free_port, wait_for

FOLDER = Path(__file__).parents[2] / "infra/kubernetes"
POOLS = ("forecast", "allocate", "evaluate")


@pytest.fixture(scope="module")
def env(tmp_path_factory):
    with control_plane(tmp_path_factory.mktemp("kubernetes")) as env:
        yield env


def kubectl(env, *arguments, objects=(), check=True):
    command = ["kubectl", "--namespace=trialfleet", *arguments]
    done = subprocess.run(command, env=env, input=yaml.dump_all(objects), capture_output=True, text=True)
    assert not (check and done.returncode), done.stderr
    return done


def listed(env, kind):
    return json.loads(kubectl(env, "get", kind, "--output=json").stdout)["items"]


def apply(env, objects, check=True):
    flags = ("--server-side", "--validate=strict", "--warnings-as-errors", "--filename=-")
    return kubectl(env, "apply", *flags, objects=objects, check=check)


@pytest.fixture(scope="module")
def built(env):
    return list(yaml.safe_load_all(kubectl(env, "kustomize", FOLDER).stdout))


@pytest.fixture(scope="module")
def pods(env, built):
    """The server does not know KEDA's kind, so that is left out."""
    subprocess.run([FOLDER / "create-secrets.sh"], env=env, check=True)
    apply(env, [one for one in built if one["kind"] != "ScaledObject"])
    wait_for(lambda: len(listed(env, "pods")) == 9, "every pod to be admitted")
    return listed(env, "pods")


def test_every_pod_is_admitted_under_the_restricted_standard_and_finds_its_secrets(env, pods):
    apps = sorted(pod["metadata"]["labels"]["app"] for pod in pods)
    assert apps == sorted([*POOLS, "coordinator", "coordinator", "dashboard", "flower", "postgres", "redis"])
    stored = {one["metadata"]["name"]: one["data"] for one in listed(env, "secrets")}
    for pod in pods:
        for variable in pod["spec"]["containers"][0]["env"]:
            if reference := variable.get("valueFrom", {}).get("secretKeyRef"):
                assert len(base64.b64decode(stored[reference["name"]][reference["key"]])) >= 48
    subprocess.run([FOLDER / "create-secrets.sh"], env=env, check=True)
    assert stored == {one["metadata"]["name"]: one["data"] for one in listed(env, "secrets")}


def test_the_server_refuses_a_misspelt_field_and_a_root_container(env, built, pods):
    (flower,) = (one for one in built if (one["kind"], one["metadata"]["name"]) == ("Deployment", "flower"))
    for old, new, error in (("livenessProbe", "livenesProbe", "livenesProbe"), ("10001", "0", "runAsUser=0")):
        refused = apply(env, [json.loads(json.dumps(flower).replace(old, new))], check=False)
        assert refused.returncode and error in refused.stderr


def test_the_pods_commands_scale_from_zero_on_the_triggers_and_pass_their_probes(built, pods, fleet):
    """The test plays KEDA and the kubelet, with local paths and ports in place of the pods' own."""
    containers = {pod["metadata"]["labels"]["app"]: pod["spec"]["containers"][0] for pod in pods}
    triggers = {
        one["metadata"]["name"]: one["spec"]["triggers"] for one in built if "triggers" in one.get("spec", {})
    }
    port = free_port()

    def local(app, words):
        places = {"/home/trialfleet/": f"{fleet.folder}/{app}-", "0.0.0.0": "127.0.0.1", "9090": str(port)}
        for old, new in places.items():
            words = [word.replace(old, new) for word in words]
        return words

    def value(trigger):
        with urlopen(f"http://127.0.0.1:{port}/metrics") as answer:
            series = dict(line.rsplit(" ", 1) for line in answer.read().decode().splitlines())
        return float(series[trigger["metadata"]["valueLocation"]])

    def passes(pool, probe):
        command = local(pool, containers[pool][probe]["exec"]["command"])
        return not subprocess.run(command, capture_output=True).returncode

    coordinator = fleet.start(*local("coordinator", containers["coordinator"]["args"]))
    wait_for(lambda: "Coordinator ready" in coordinator.err)
    assert not any(value(trigger) for pool in POOLS for trigger in triggers[pool])
    fleet.call("submit", fleet.study(design={"rounds": 1}))
    for pool in ("evaluate", "forecast", "allocate"):
        wait_for(lambda pool=pool: all(map(value, triggers[pool])), f"demand for {pool}")
        assert not passes(pool, "readinessProbe")
        worker = fleet.start(*local(pool, containers[pool]["args"]))
        wait_for(lambda pool=pool: passes(pool, "readinessProbe"), f"{pool} to be ready")
        assert passes(pool, "livenessProbe")
    fleet.call("wait", "small", "--timeout", 120)
    assert not any(value(trigger) for pool in POOLS for trigger in triggers[pool])
    worker.kill()
    subprocess.run(["touch", "--date=5 minutes ago", fleet.folder / "allocate-status"], check=True)
    assert not passes("allocate", "livenessProbe")
