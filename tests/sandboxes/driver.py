"""Runs one program in one sandbox: in the test's own process, or as a script that stands for a worker."""

import importlib
import pickle
import sys
from types import SimpleNamespace

from trialfleet_core.errors import Fault
from trialfleet_workers.sandboxes.interface import Launch
from trialfleet_workers.sandboxes.workspace import workspace_in


def perform(kind, scratch, command, files, fields):
    # Not by entry point: as another user, this runs on the system's Python, which has no libraries.
    sandbox = getattr(importlib.import_module(f"trialfleet_workers.sandboxes.{kind}"), kind.title())()
    with workspace_in(scratch) as workspace:
        for name, file in files.items():
            workspace.write(name, file)
        launch = Launch(command, workspace, **fields)
        ran = SimpleNamespace(ending=None, fault=None, message=None)
        try:
            ran.ending = sandbox.run(launch)
        except Fault as fault:
            ran.fault, ran.message = fault.kind, str(fault)
        ran.stdout, ran.stderr = launch.stdout.kept().decode(), launch.stderr.kept().decode()
        ran.left = workspace.read_back() if ran.ending and ran.ending.cause == "exit" else None
    return ran


if __name__ == "__main__":
    pickle.dump(perform(*pickle.load(sys.stdin.buffer)), sys.stdout.buffer)
