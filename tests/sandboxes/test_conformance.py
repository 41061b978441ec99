"""What every sandbox does, whether or not it confines."""

import os
import pickle
import signal
import socket
import subprocess
import threading
from concurrent.futures import ThreadPoolExecutor

import psutil
import pytest

from trialfleet_core.errors import FaultKind
from trialfleet_workers.sandboxes.containers import LABEL, owner
from trialfleet_workers.sandboxes.workspace import File, socket_path

MB = 2**20


def python(source):
    return ["python3", "-c", source]


def escaping(sleepers):
    """Three children: a plain one, one in a session of its own, and one that is also orphaned."""
    return f"{sleepers.command} & setsid {sleepers.command} & (setsid {sleepers.command} &);"


def containers_of(name):
    command = ["podman", "ps", "--all", "--quiet", f"--filter=label={LABEL}={name}"]
    return subprocess.run(command, capture_output=True, check=True).stdout.split()


def test_a_program_gets_its_input_files_arguments_and_variables(box):
    script = File(b'#!/bin/sh\ncat /dev/stdin d/a; echo "$1|$GIVEN|$CUDA_VISIBLE_DEVICES" >/dev/stderr', True)
    files = {"run": script, "d/a": File(b"file")}
    ran = box.run(["./run", "two $words"], files=files, stdin=b"in ", env={"GIVEN": "a b"}, gpu="3")
    assert (ran.ending.cause, ran.ending.number) == ("exit", 0)
    assert (ran.stdout, ran.stderr) == ("in file", "two $words|a b|3\n")
    assert list(box.scratch.iterdir()) == []


def test_a_program_need_not_read_a_large_input_and_has_no_other_descriptor(box):
    ran = box.run("ls /proc/$$/fd", stdin=b"x" * 5 * MB)
    assert ran.stdout.split() == ["0", "1", "2"]


@pytest.mark.parametrize("code", [125, 127, 137])
def test_an_exit_code_that_a_sandbox_also_uses_is_still_the_programs_own(box, code):
    ending = box.run(f"exit {code}").ending
    assert (ending.cause, ending.number) == ("exit", code)


def test_a_crash_is_told_from_an_exit(box):
    ending = box.run("kill -SEGV $$").ending
    assert (ending.cause, ending.number) == ("signal", signal.SIGSEGV)


@pytest.mark.parametrize("number", [signal.SIGKILL, signal.SIGTERM])
def test_a_kill_from_outside_is_told_from_an_exit_and_from_the_memory_limit(box, sleepers, number):
    with ThreadPoolExecutor() as pool:
        running = pool.submit(box.run, sleepers.command.split(), limits={"memory_bytes": 200 * MB})
        sleepers.started_here().send_signal(number)
    assert (running.result().ending.cause, running.result().ending.number) == ("signal", number)


@pytest.mark.parametrize("program", ["no-such-program", "./not-executable", "./no-interpreter"])
def test_a_command_that_cannot_start_is_fatal(box, program):
    files = {"not-executable": File(b"#!/bin/sh\n"), "no-interpreter": File(b"#!/no/such\n", True)}
    ran = box.run([program], files=files)
    assert ran.fault is FaultKind.FATAL
    assert f'"{program}" cannot start' in ran.message


def test_no_descendant_survives_a_program_that_exits(box, sleepers):
    child = f"setsid sh -c 'echo >up; exec {sleepers.command}'"
    ran = box.run(f"mkfifo up; {escaping(sleepers)} ({child} &); read up <up")
    assert (ran.ending.cause, ran.ending.number) == ("exit", 0)
    assert sleepers.alive() == []


def test_no_descendant_survives_a_timeout(box, sleepers):
    ran = box.run(f"trap '' TERM; {escaping(sleepers)} wait", limits={"seconds": 0.3})
    assert ran.ending.cause == "time"
    assert sleepers.alive() == []


@pytest.mark.parametrize("kind", ["process", "bubblewrap", "podman"])
def test_stopping_ends_the_program_and_gives_no_ending(make_box, kind, sleepers):
    stop = threading.Event()
    with ThreadPoolExecutor() as pool:
        running = pool.submit(make_box(kind).run, f"{escaping(sleepers)} wait", stop=stop)
        sleepers.wait_for(3)
        stop.set()
    assert running.result().fault is FaultKind.STOPPED
    assert sleepers.alive() == []


def test_nothing_outlives_a_worker_whose_whole_group_is_killed(box, sleepers, until):
    with box.worker(f"{escaping(sleepers)} wait") as worker:
        sleepers.wait_for(3)
        name, below = owner(worker.pid), psutil.Process(worker.pid).children(recursive=True)
        assert box.kind != "podman" or containers_of(name)
        os.killpg(worker.pid, signal.SIGKILL)
    until(lambda: not any(map(is_running, below)))
    assert sleepers.alive() == []
    assert box.kind != "podman" or containers_of(name) == []


def is_running(process):
    try:
        return process.is_running() and process.status() != psutil.STATUS_ZOMBIE
    except psutil.NoSuchProcess:
        return False


@pytest.mark.parametrize("kind", ["process", "bubblewrap", "podman"])
@pytest.mark.parametrize("number", [signal.SIGKILL, signal.SIGTERM])
def test_losing_the_supervisor_is_a_passing_fault_and_ends_the_program(
    make_box, kind, sleepers, until, number
):
    box = make_box(kind)
    with box.worker(f"{sleepers.command} & wait") as worker:
        sleepers.wait_for(1)
        [supervisor] = psutil.Process(worker.pid).children()
        supervisor.send_signal(number)
        assert pickle.load(worker.stdout).fault is FaultKind.TRANSIENT
    until(lambda: not sleepers.alive())


def test_the_timeout_holds_while_the_worker_is_frozen(make_box, sleepers, until):
    with make_box("process").worker(sleepers.command, limits={"seconds": 3}) as worker:
        sleepers.wait_for(1)
        worker.send_signal(signal.SIGSTOP)
        try:
            until(lambda: not sleepers.alive())
        finally:
            worker.send_signal(signal.SIGCONT)
        assert pickle.load(worker.stdout).ending.cause == "time"


def test_endless_output_hits_a_limit_and_the_worker_carries_on(box):
    ran = box.run(["yes", "x" * 100])
    assert ran.ending.cause == "output"
    assert len(ran.stdout) < 100_000
    assert box.run("echo fine").stdout == "fine\n"


def test_growing_memory_hits_its_limit(box):
    growing = "import time\nkept = [b'x' * 2**20 for _ in range(1000)]\ntime.sleep(300)"
    assert box.run(python(growing), limits={"memory_bytes": 64 * MB}).ending.cause == "memory"


def test_memory_is_summed_over_processes_and_ends_them_all(box):
    each = "import os, time\nos.fork(); os.fork()\nkept = b'x' * 50 * 2**20\ntime.sleep(300)"
    ran = box.run(python(each), limits={"memory_bytes": 100 * MB, "seconds": 120})
    assert ran.ending.cause == "memory" and ran.ending.seconds < 120


def test_memory_that_processes_share_counts_once(box):
    forks = "import os, time\nkept = b'x' * 50 * 2**20\nos.fork(); os.fork()\ntime.sleep(0.3)"
    ending = box.run(python(forks), limits={"memory_bytes": 120 * MB}).ending
    assert (ending.cause, ending.number) == ("exit", 0)


@pytest.mark.parametrize(
    "script",
    ["head -c 100M /dev/zero >big; sleep 300", "exec 3>big; rm big; head -c 100M /dev/zero >&3; sleep 300"],
    ids=["named", "deleted"],
)
def test_disk_writes_hit_their_limit(box, script):
    assert box.run(script, limits={"disk_bytes": 5 * MB}).ending.cause == "disk"


def test_pinned_files_do_not_count_against_the_disk_limit_but_a_last_write_does(box):
    given = {"files": {"data": File(b"x" * 3 * MB)}, "limits": {"disk_bytes": 2 * MB}}
    assert box.run("head -c 1M data >copy", **given).ending.cause == "exit"
    assert box.run("cat data >copy", **given).ending.cause == "disk"


def test_forking_hits_its_limit(box):
    forking = """
import os, time
for made in range(100):
    try:
        if not os.fork():
            time.sleep(300)
    except OSError:
        raise SystemExit(made)
time.sleep(300)"""
    ending = box.run(python(forking), limits={"processes": 20}).ending
    assert (ending.cause, ending.number) == (("processes", 0) if box.kind == "process" else ("exit", 19))


def test_a_busy_program_gets_no_more_than_its_cpus(box):
    # Load can only make it slower, so this bound cannot fail by chance.
    ran = box.run(python("import time\nwhile time.process_time() < 0.4: pass"), limits={"cpus": 0.25})
    assert ran.ending.cause == "exit"
    assert ran.ending.seconds > 0.9


def test_a_unix_socket_reaches_the_worker_with_the_network_off(box):
    client = (
        "import os, socket\ns = socket.socket(socket.AF_UNIX)\ns.connect(os.environ['DOOR'])\ns.send(b'hi')"
    )
    with socket_path() as path, socket.socket(socket.AF_UNIX) as server:
        server.bind(str(path))
        server.listen()
        if box.user:  # the worker, which would own these, is another user here
            path.parent.chmod(0o755)
            path.chmod(0o777)
        assert box.run(python(client), sockets={"DOOR": path}).ending.number == 0
        with server.accept()[0] as connection:
            assert connection.recv(2) == b"hi"


def test_edits_are_read_back_without_following_links_or_opening_pipes(box):
    (box.open_folder / "outside").write_text("private")
    script = f"""echo more >>a; rm b; mkdir d; echo new >d/c; chmod 100 d/c; chmod 0 d
        ln -s {box.open_folder}/outside link; ln -s / root; mkfifo pipe"""
    left = box.run(script, files={"a": File(b"old\n"), "b": File(b"")}).left
    assert left.files == {"a": File(b"old\nmore\n"), "d/c": File(b"new\n", True)}
    assert left.links == {"link": f"{box.open_folder}/outside", "root": "/"}
    assert left.special == ["pipe"]


def test_a_folder_that_the_program_locked_is_still_removed(box):
    assert box.run("mkdir -p a/b; chmod 0 a .; kill -ABRT $$").ending.number == signal.SIGABRT
    assert list(box.scratch.iterdir()) == []
