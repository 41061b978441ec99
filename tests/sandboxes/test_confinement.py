"""What Bubblewrap and Podman keep from a program, and what happens where they cannot be had."""

import os
import shutil
import socket
import subprocess
import sys
import threading
import uuid
from dataclasses import replace

import pytest

from support.images import base_image
from trialfleet_core.errors import Fault, FaultKind
from trialfleet_workers.sandboxes import containers, diagnose, engine, sweep
from trialfleet_workers.sandboxes import podman as podman_sandbox


def podman(*arguments):
    return subprocess.run(["podman", *arguments], capture_output=True, check=True, text=True).stdout.strip()


def test_a_listener_on_loopback_is_out_of_reach_unless_the_network_is_asked_for(confined):
    with socket.create_server(("127.0.0.1", 0)) as listener:
        connect = ["python3", "-c", f"import socket; socket.create_connection({listener.getsockname()})"]
        assert "ConnectionRefusedError" in confined.run(connect).stderr
        assert confined.run(connect, network=True).ending.number == 0


def test_a_file_outside_is_unseen_unless_it_is_mounted_and_then_it_is_read_only(confined):
    (data := confined.open_folder / "odd, name:x").mkdir()
    (data / "file").write_text("data")
    data.chmod(0o777)
    (data / "file").chmod(0o666)
    script = f"cat '{data}/file' && echo changed >'{data}/file'"
    assert "No such file" in confined.run(script).stderr
    mounted = confined.run(script, mounts=[str(data)])
    assert mounted.stdout == "data"
    assert "Read-only" in mounted.stderr


def test_of_the_workers_environment_only_what_is_passed_gets_in(confined, monkeypatch):
    for name in ("PRIVATE", "no_proxy", "TRIALFLEET_BROKER"):
        monkeypatch.setenv(name, "not-for-you")
    monkeypatch.setenv("SHARED", "for\nyou")
    seen = confined.run("env; cat /proc/*/environ /proc/*/cmdline", passed=["SHARED"]).stdout
    assert "SHARED=for\nyou" in seen
    assert "not-for-you" not in seen


def test_a_program_has_no_capabilities_and_can_write_only_to_its_own_folders(confined):
    script = """grep -E '^(CapPrm|CapEff|CapAmb|NoNewPrivs)' /proc/self/status | cut -f2
        for d in / /usr /etc /dev /run /var/tmp /trialfleet /tmp /dev/shm .; do [ -w $d ] && echo $d; done"""
    assert confined.run(script).stdout.split() == [*["0" * 16] * 3, "1", "/tmp", "/dev/shm", "."]


def test_a_worker_that_is_root_does_not_lend_its_ownership_of_files(confined):
    (private := confined.open_folder / "private").write_text("the owner's alone")
    private.chmod(0o600)
    ran = confined.run(["cat", str(private)], mounts=[str(private)])
    assert ("Permission denied" in ran.stderr) == (os.geteuid() == 0)


@pytest.mark.parametrize("folder", ["/tmp", "/dev/shm"])
def test_temporary_folders_count_against_the_disk_limit(confined, folder):
    ran = confined.run(f"head -c 20M /dev/zero >{folder}/big", limits={"disk_bytes": 2**20})
    assert ran.ending.cause == "disk"


@pytest.mark.parametrize("kind", ["bubblewrap", "podman"])
def test_a_sandbox_that_is_not_installed_pauses_the_run_and_nothing_runs(bound, kind, tmp_path, monkeypatch):
    evaluate = bound(["/bin/touch", str(tmp_path / "ran")], isolation=kind)
    monkeypatch.setenv("PATH", str(tmp_path))
    with pytest.raises(Fault, match=f"not installed.*apt-get install {kind}") as caught:
        evaluate()
    assert caught.value.kind is FaultKind.FATAL
    assert not (tmp_path / "ran").exists()


def test_a_sandbox_that_does_not_come_up_is_a_fault_in_its_own_words(confined):
    ran = confined.run("true", mounts=[str(confined.open_folder / "absent")])
    assert ran.ending is None
    assert "could not make a sandbox" in ran.message
    assert "absent" in ran.message


def test_a_limit_that_podman_accepts_and_ignores_is_found_by_workers_and_doctor(
    make_box, tmp_path, monkeypatch
):
    """The wrapper stands for a Podman that lists the memory controller but never applies it."""
    box, wrapper = make_box("podman"), tmp_path / "podman"
    drop_memory = 'for a; do shift; case $a in --memory*) ;; *) set -- "$@" "$a";; esac; done'
    wrapper.write_text(f'#!/bin/sh\n{drop_memory}\nexec {shutil.which("podman")} "$@"\n')
    wrapper.chmod(0o755)
    monkeypatch.setenv("PATH", f"{tmp_path}:{os.environ['PATH']}")
    monkeypatch.setattr(podman_sandbox, "_enforced", set())
    (check,) = [one for one in diagnose() if one.name == "podman"]
    assert (check.ok, check.detail) == (False, "Podman runs here, but cannot enforce memory")
    ran = box.run("echo ran", limits={"memory_bytes": 2**30})
    assert (ran.fault, ran.stdout) == (FaultKind.FATAL, "") and "cannot enforce memory" in ran.message
    wrapper.unlink()
    assert box.run("echo ran", limits={"memory_bytes": 2**30}).stdout == "ran\n"


def test_a_limit_whose_controller_podman_lacks_pauses_the_run(make_box, monkeypatch):
    box = make_box("podman")
    host = replace(engine.host(), controllers=frozenset({"cpu"}))
    monkeypatch.setattr(engine, "host", lambda: host)
    monkeypatch.setattr(podman_sandbox, "_enforced", set())
    ran = box.run("true", limits={"memory_bytes": 2**30, "cpus": 1})
    assert ran.fault is FaultKind.FATAL
    assert "cannot enforce memory; use cgroup v2" in ran.message


def test_an_image_is_resolved_once_whatever_becomes_of_its_tag(bound, resolved_image):
    tag = f"localhost/trialfleet-test-{uuid.uuid4().hex}"
    podman("tag", base_image(), tag)
    evaluate = bound("""echo '{"score": 1}'""", isolation="podman", image=tag)
    try:
        prepared = evaluate.evaluator.prepare(evaluate.fresh_context())
    finally:
        podman("untag", base_image(), tag)
    assert evaluate.traits.prepares
    assert evaluate(prepared=prepared).status == "ok"
    assert evaluate.context.observed["image"] == "sha256:" + podman("inspect", "-f{{.Id}}", base_image())


def test_a_missing_image_pauses_the_run(resolved_image):
    with socket.socket() as closed:
        closed.bind(("127.0.0.1", 0))
        with pytest.raises(Fault, match=r"cannot be pulled.*podman pull") as caught:
            engine.resolve(f"127.0.0.1:{closed.getsockname()[1]}/absent", threading.Event())
    assert caught.value.kind is FaultKind.FATAL


def test_a_worker_that_gets_another_image_under_the_same_name_refuses_it(resolved_image, monkeypatch):
    monkeypatch.setattr(engine, "_pull", lambda name, stop: None)
    with pytest.raises(Fault, match="podman save"):
        engine.fetch({**resolved_image, "image": "sha256:" + "0" * 64}, threading.Event())


def test_sweeping_removes_a_dead_workers_container_and_no_other():
    image = base_image()
    with subprocess.Popen(["cat"], stdin=subprocess.PIPE) as worker:
        dead = containers.owner(worker.pid)
    host, boot, _, *process = dead.split("/")
    unseen = "/".join([host, boot, "1", *process])
    made = [
        podman("create", "--network=none", f"--label={containers.LABEL}={name}", image, "true")
        for name in (dead, containers.owner(), unseen)
    ]
    try:
        sweep()
        left = podman("ps", "--all", "--quiet", "--no-trunc").split()
        assert [one in left for one in made] == [False, True, True]
    finally:
        subprocess.run(containers.remove_command("podman", *made), capture_output=True)


def test_diagnosis_finds_all_three_working(resolved_image):
    assert {one.name: one.ok for one in diagnose()} == {"bubblewrap": True, "podman": True, "process": True}


def test_without_the_tools_diagnosis_names_remedies_and_sweeping_is_silent(tmp_path):
    script = """import sys, trialfleet_workers.sandboxes as s
s.sweep()
assert not {"numpy", "pydantic", "podman"} & set(sys.modules)
print([one.remedy for one in s.diagnose() if not one.ok])"""
    done = subprocess.run(
        [sys.executable, "-c", script], env=os.environ | {"PATH": str(tmp_path)}, capture_output=True
    )
    assert done.stderr == b""
    assert b"install bubblewrap" in done.stdout
    assert b"install podman" in done.stdout
