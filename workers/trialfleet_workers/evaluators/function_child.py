"""A process that calls a function evaluator, once for each request. See `function_processes`."""

import json
import os
import pickle
import signal
import sys
import threading
from multiprocessing.connection import Connection
from typing import Any

from trialfleet_core.errors import FaultKind
from trialfleet_workers.evaluators.function_call import call, described


def _end_with_parent(lifeline: int) -> None:
    """The pipe closes when the parent dies, however it does. This process leads its own group."""
    os.read(lifeline, 1)
    os.killpg(0, signal.SIGKILL)


def main(descriptor: int, lifeline: int) -> None:
    for own in (descriptor, lifeline):
        os.set_inheritable(own, False)
    threading.Thread(target=_end_with_parent, args=[lifeline], daemon=True).start()
    # A parent that was started in the background passes on an ignored SIGINT.
    signal.signal(signal.SIGINT, signal.default_int_handler)
    parent = Connection(descriptor)

    def send(message: object) -> None:
        sys.stdout.flush()
        parent.send_bytes(json.dumps(message).encode())

    def on_step(values: Any) -> bool:
        send({"yielded": values})
        return bool(parent.recv())

    try:
        sys.argv = parent.recv()
        pickled = parent.recv_bytes()
        request = parent.recv()
        try:
            function = pickle.loads(pickled)
        except Exception as error:
            message = (
                f"the function cannot be loaded in another process ({described(error)['message'].strip()}); "
                "make what it uses inside the function, or run it without processes"
            )
            return send({"fault": [message, FaultKind.FATAL, 0], "ended": True})
        del pickled
        while True:
            send(call(function, request, on_step))
            request = parent.recv()
    except (EOFError, ConnectionError, KeyboardInterrupt):
        return None
