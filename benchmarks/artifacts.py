"""What a large artifact costs in RAM and time, beside an empty one, and beside fsspec's own copy of it.

PYTHONPATH=tests python -m benchmarks.artifacts [--megabytes N] [--store folder|s3]
"""

import argparse
import os
import subprocess
import sys
import tempfile
import time
from contextlib import ExitStack
from pathlib import Path

from support.desk import Desk
from support.seaweedfs import BUCKET, S3Server

# The program saves a checkpoint, asks for another attempt, and then leaves the restored file as its artifact.
PROGRAM = """
[ -e model.pt ] || { yes | head -c $1 > model.pt; exit 75; }
echo '{"score": 1}'
"""
PEER = """
import sys, fsspec
files, path = fsspec.url_to_fs(sys.argv[2])
files.put_file(sys.argv[1], path)
files.get_file(path, sys.argv[1])
"""
COMMANDS = {
    "run": ["run", "study.toml", "--workers", "1"],
    "artifacts": ["artifacts", "small", "--best", "-o", "best"],
    "verify": ["verify", "small"],
}


def measured(desk, *arguments):
    """Seconds, and the peak resident megabytes of the largest process."""
    began, quiet = time.monotonic(), {"stdout": subprocess.DEVNULL, "stderr": subprocess.DEVNULL}
    # A child's peak starts at that of the process which forked it, so a small one does the forking.
    timed = [sys.executable, "-S", "-c", _PEAK, desk.folder / "peak", sys.executable, *arguments]
    subprocess.run(timed, cwd=desk.folder, env=desk.env, check=True, **quiet)
    return time.monotonic() - began, int((desk.folder / "peak").read_text()) * 1024 / 1e6


_PEAK = """
import resource, subprocess, sys
subprocess.run(sys.argv[2:], check=True)
print(resource.getrusage(resource.RUSAGE_CHILDREN).ru_maxrss, file=open(sys.argv[1], "w"))
"""


def costs(store, size):
    with tempfile.TemporaryDirectory() as folder:
        desk = Desk(Path(folder))
        desk.write("train.sh", PROGRAM)
        evaluator = {"kind": "command", "command": ["sh", "train.sh", size], "files": ["train.sh"]}
        desk.study(
            options={"grid": {"x": [1]}},
            design={"sample": 1, "rounds": 0},
            evaluator=evaluator | {"artifacts": ["model.pt"], "checkpoint": ["model.pt"]},
            artifacts={"store": store},
        )
        for name, command in COMMANDS.items():
            yield name, *measured(desk, "-m", "trialfleet", *command)
        assert (desk.folder / "best/model.pt").stat().st_size == size
        yield "fsspec, put and get", *measured(desk, "-c", PEER, "best/model.pt", f"{store}/peer")


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--megabytes", type=int, default=1000)
    parser.add_argument("--store", choices=["folder", "s3"], action="append")
    arguments = parser.parse_args()
    print("| store | command | MB with 1 byte | MB with the file | added | seconds |\n" + "| --- " * 6 + "|")
    for name in arguments.store or ["folder", "s3"]:
        with ExitStack() as stack:
            if name == "s3":
                os.environ |= (server := S3Server()).env
                stack.enter_context(server)
            store = f"s3://{BUCKET}/bench" if name == "s3" else "store"
            small = {command: peak for command, _, peak in costs(store, 1)}
            for command, seconds, peak in costs(store, arguments.megabytes * 10**6):
                figures = f"{small[command]:.0f} | {peak:.0f} | {peak - small[command]:.0f} | {seconds:.1f}"
                print(f"| {name} | {command} | {figures} |", flush=True)


if __name__ == "__main__":
    main()
