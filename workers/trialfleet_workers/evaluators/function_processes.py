"""Calling a function evaluator in child processes, so that several calls use several cores.

The function is pickled by value, so it may be defined in a notebook, and no child imports `__main__`.
"""

import json
import os
import signal
import subprocess
import sys
import threading
from contextlib import suppress
from multiprocessing import Pipe

import cloudpickle

from trialfleet_core.digests import Json
from trialfleet_core.errors import BadInput, Fault, FaultKind
from trialfleet_workers.evaluators.function_call import Function, OnStep

_START = (
    "import sys; sys.path[:] = sys.argv[3:]; "
    "from trialfleet_workers.evaluators.function_child import main; main(*map(int, sys.argv[1:3]))"
)
_THREAD_VARIABLES = ("OMP_NUM_THREADS", "OPENBLAS_NUM_THREADS", "MKL_NUM_THREADS")
_POLL_SECONDS = 0.1
_GRACE_SECONDS = 3


class FunctionProcesses:
    """A child is started whenever a call finds none idle, and is kept for later calls until `close`."""

    def __init__(self, function: Function, threads: int) -> None:
        """`threads` is for the numerical libraries of each child, unless the environment sets them."""
        try:
            self._pickled: bytes = cloudpickle.dumps(function)
        except Exception as error:
            raise BadInput(
                f"the function cannot be sent to other processes ({error!s:.200}); make such objects inside "
                "the function, or run it without processes"
            ) from None
        limited = any(name in os.environ for name in _THREAD_VARIABLES)
        self._variables = {} if limited else dict.fromkeys(_THREAD_VARIABLES, str(threads))
        self._idle: list[_Child] = []
        self._all: set[_Child] = set()
        self._lock, self._closed = threading.Lock(), False

    def call(self, request: Json, on_step: OnStep, stop: threading.Event) -> Json:
        """As `function_call.call`. If the process dies, the reply has its "exit" code."""
        child, is_new = self._take()
        reply: Json = {"ended": True}
        try:
            reply = child.call(self._pickled if is_new else None, request, on_step, stop)
        finally:
            if "ended" in reply:
                child.end()
                child.connection.close()
            with self._lock:
                self._all.discard(child) if "ended" in reply else self._idle.append(child)
        return reply

    def _take(self) -> tuple["_Child", bool]:
        with self._lock:
            if self._closed:
                raise Fault("the run has stopped", FaultKind.STOPPED)
            if self._idle:
                return self._idle.pop(), False
            self._all.add(child := _Child(self._variables))
            return child, True

    def close(self) -> None:
        with self._lock:
            self._closed, children = True, list(self._all)
        for child in children:
            child.process.send_signal(signal.SIGINT)
        for child in children:
            child.end(interrupt=False)


class _Child:
    def __init__(self, variables: dict[str, str]) -> None:
        self.connection, theirs = Pipe()
        watched, self._lifeline = Pipe(duplex=False)
        with theirs, watched:
            descriptors = [theirs.fileno(), watched.fileno()]
            # In a session of its own, Ctrl-C reaches it only through the run, which pauses first.
            self.process = subprocess.Popen(
                [sys.executable, "-c", _START, *map(str, descriptors), *map(str, sys.path)],
                stdin=subprocess.DEVNULL,
                pass_fds=descriptors,
                env={**os.environ, **variables},
                start_new_session=True,
            )
        self._ending = threading.Lock()

    def call(self, pickled: bytes | None, request: Json, on_step: OnStep, stop: threading.Event) -> Json:
        with suppress(EOFError, ConnectionError):
            if pickled is not None:
                self.connection.send(list(sys.argv))
                self.connection.send_bytes(pickled)
            self.connection.send(request)
            while "yielded" in (reply := self._receive(stop)):
                self.connection.send(on_step(reply["yielded"]))
            return reply
        self.end(interrupt=False)
        return {"exit": self.process.returncode, "ended": True}

    def _receive(self, stop: threading.Event) -> Json:
        while not self.connection.poll(_POLL_SECONDS):
            if stop.is_set():
                raise Fault("the function was stopped", FaultKind.STOPPED)
            if self.process.poll() is not None:  # A process that it forked may hold the connection open.
                raise EOFError
        reply: Json = json.loads(self.connection.recv_bytes())
        return reply

    def end(self, interrupt: bool = True) -> None:
        """Give the function a moment for its `finally` blocks, and then kill all that it has started."""
        with self._ending:
            if self._lifeline.closed:
                return
            if interrupt:
                self.process.send_signal(signal.SIGINT)
            with suppress(subprocess.TimeoutExpired):
                self.process.wait(_GRACE_SECONDS)
            with suppress(ProcessLookupError, PermissionError):
                os.killpg(self.process.pid, signal.SIGKILL)
            self.process.wait()
            self._lifeline.close()
