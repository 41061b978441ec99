"""What can be read from the files in infra/. `make fleet-test` runs them."""

import re
import subprocess
import sys
from pathlib import Path

import pytest
import yaml

ROOT = Path(__file__).parents[2]
TEXT = (ROOT / "infra/compose.yaml").read_text()
COMPOSE = yaml.safe_load(TEXT)
SERVICES = COMPOSE["services"]


@pytest.mark.parametrize("name", ["forecast", "allocate", "evaluate", "flower"])
def test_workers_and_flower_have_no_way_to_the_database(name):
    assert not set(SERVICES[name]["networks"]) & set(SERVICES["postgres"]["networks"])
    assert not re.search("POSTGRES|LEDGER", str(SERVICES[name]))
    assert all(network["driver_opts"]["isolate"] == "true" for network in COMPOSE["networks"].values())


def test_all_who_use_the_artifact_store_get_its_credentials_and_only_workers_get_the_keys():
    def readers(file):
        return {name for name, service in SERVICES.items() if file in str(service.get("env_file"))}

    assert readers("workers.env") == {"forecast", "allocate", "evaluate"}
    assert readers("store.env") == readers("workers.env") | {"coordinator", "dashboard"}


def test_ports_are_published_on_loopback_alone():
    ports = [port for service in SERVICES.values() for port in service.get("ports", ())]
    assert len(ports) == 4
    assert all(port.startswith("127.0.0.1:") for port in ports)


def test_no_service_is_root():
    assert re.findall(r"(?m)^USER (.*)", (ROOT / "infra/Containerfile").read_text()) == ["10001:10001"]
    for name, service in SERVICES.items():
        assert service.get("user") == (None if "FLEET_IMAGE" in service["image"] else name)
        assert service["cap_drop"] == ["ALL"]


def test_passwords_have_no_default_and_their_files_are_ignored():
    assert set(re.findall(r"\$\{\w+PASSWORD(..)", TEXT)) == {":?"}
    assert {".env", "store.env", "workers.env"} <= set((ROOT / "infra/.gitignore").read_text().split())


def test_redis_evicts_nothing():
    assert "\nmaxmemory-policy noeviction\n" in (ROOT / "infra/redis.conf").read_text()


@pytest.mark.parametrize(
    ("arguments", "message"),
    [(["scale", "many"], "N must be a whole number"), (["up"], "apt-get install podman")],
)
def test_the_script_says_what_is_wrong(tmp_path, arguments, message):
    command = [sys.executable, ROOT / "infra/fleet.py", *arguments]
    done = subprocess.run(command, env={"PATH": str(tmp_path)}, capture_output=True, text=True)
    assert done.returncode == 1
    assert message in done.stderr
