"""What can be read from infra/kubernetes. `make test-kubernetes` gives it to an API server."""

from pathlib import Path

import pytest
import yaml
from typer.main import get_command

from trialfleet.cli.main import app

FOLDER = Path(__file__).parents[2] / "infra/kubernetes"
FILES = yaml.safe_load((FOLDER / "kustomization.yaml").read_text())["resources"]
OBJECTS = [one for name in FILES for one in yaml.safe_load_all((FOLDER / name).read_text())]


def specs(*kinds):
    return {one["metadata"]["name"]: one["spec"] for one in OBJECTS if one["kind"] in kinds}


PODS = {name: spec["template"] for name, spec in specs("Deployment", "StatefulSet").items()}


def selects(selector, pod):
    labels = PODS[pod]["metadata"]["labels"]
    return selector.get("matchLabels", {}).items() <= labels.items() and all(
        (labels.get(rule["key"]) in rule["values"]) == (rule["operator"] == "In")
        for rule in selector.get("matchExpressions", ())
    )


def allows(pod, direction, peer, port):
    policies = [
        policy
        for policy in specs("NetworkPolicy").values()
        if selects(policy["podSelector"], pod) and direction.title() in policy["policyTypes"]
    ]
    return not policies or any(
        port in [one["port"] for one in rule.get("ports", [{"port": port}])]
        and any(
            "podSelector" in other and selects(other["podSelector"], peer)
            for other in rule.get("from", rule.get("to", [{"podSelector": {}}]))
        )
        for policy in policies
        for rule in policy.get(direction, ())
    )


@pytest.mark.parametrize("name", sorted(PODS.keys() - {"postgres", "redis"}))
def test_all_reach_the_broker_and_only_coordinators_and_the_dashboard_the_ledger(name):
    may = name in ("coordinator", "dashboard")
    assert allows(name, "egress", "postgres", 5432) == allows("postgres", "ingress", name, 5432) == may
    assert ("ledger" in str(PODS[name])) == may
    assert allows(name, "egress", "redis", 6379) and allows("redis", "ingress", name, 6379)
    assert not allows("dashboard", "ingress", name, 8484)


def test_the_commands_are_real_and_agree_with_grace_periods_and_scaling_targets():
    root, scaled = get_command(app), specs("ScaledObject")
    for name in PODS.keys() - {"postgres", "redis"}:
        command, *flags = PODS[name]["spec"]["containers"][0]["args"]
        given = root.get_command(None, command).make_context(command, flags).params
        if command == "worker":
            assert given["stop_timeout"] + 30 <= PODS[name]["spec"]["terminationGracePeriodSeconds"]
            assert scaled[name]["triggers"][0]["metadata"]["targetValue"] == str(given["concurrency"])
