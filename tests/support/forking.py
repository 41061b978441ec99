"""Start `trialfleet` by forking a process that has imported it already, which saves seconds at each start.

The tests of installing, of `up` and of the manual start it afresh, so they cover its imports.
"""

import gc
import json
import os
import subprocess
import sys
import tempfile
import threading
from functools import cache
from importlib import import_module

# Polars is left out, because its threads do not survive a fork.
PRELOADED = (
    "alembic.command",
    "celery.apps.worker",
    "celery.concurrency.prefork",
    "kombu.transport.redis",
    "psycopg",
    "sqlalchemy.dialects.postgresql",
    "sqlalchemy.dialects.sqlite",
    "trialfleet.cli.main",
    "trialfleet.planning.planner",
    "trialfleet.scheduler.running",
    "trialfleet.scheduler.service",
    "trialfleet_workers.allocators.batch",
    "trialfleet_workers.evaluators.command",
    "trialfleet_workers.forecasters.gp.model",
    "trialfleet_workers.runtime.embedded",
    "trialfleet_workers.runtime.worker",
)
_lock = threading.Lock()


@cache
def _server():
    """It ends when its input closes, which is when the tests end."""
    pipes = {"stdin": subprocess.PIPE, "stdout": subprocess.PIPE}
    return subprocess.Popen([sys.executable, "-P", __file__], text=True, start_new_session=True, **pipes)


def _ask(**request):
    with _lock:
        print(json.dumps(request), file=_server().stdin, flush=True)
        return json.loads(_server().stdout.readline())


class Forked:
    """A `trialfleet` process in a session of its own, with the `pid` and `poll` of a `Popen`."""

    def __init__(self, arguments, folder, env, paths):
        self.pid = _ask(arguments=arguments, folder=str(folder), env=env, paths=list(map(str, paths)))
        self.returncode = None

    def poll(self):
        if self.returncode is None:
            self.returncode = _ask(poll=self.pid)
        return self.returncode


def _serve():
    """Answer requests. This returns only in a child, once that is ready to run its command."""
    while line := sys.stdin.readline():
        request = json.loads(line)
        if "poll" in request:
            pid, status = os.waitpid(request["poll"], os.WNOHANG)
            answer = os.waitstatus_to_exitcode(status) if pid else None
        else:
            ready, becoming_ready = os.pipe()
            if not (answer := os.fork()):
                _enter(**request)
                os.close(ready)
                return os.close(becoming_ready)
            os.close(becoming_ready)
            os.read(ready, 1)
            os.close(ready)
        print(json.dumps(answer), flush=True)
    return os._exit(0)


def _enter(arguments, folder, env, paths):
    os.setsid()
    os.chdir(folder)
    os.environ.clear()
    os.environ.update(env)
    tempfile.tempdir = None
    for number, path in enumerate([os.devnull, *paths]):
        with open(path, "w" if number else "r") as file:
            os.dup2(file.fileno(), number)
    sys.argv = ["trialfleet", *arguments]


if __name__ == "__main__":
    for name in PRELOADED:
        import_module(name)
    gc.freeze()
    _serve()
    import_module("trialfleet.cli.main").main()
