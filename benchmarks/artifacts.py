"""What a large artifact costs in RAM and time, beside an empty one, and beside fsspec's own copy of it.

PYTHONPATH=tests python -m benchmarks.artifacts [--megabytes N]
"""

import argparse
import os
import subprocess
import sys
import tempfile
import time
from pathlib import Path

from support.desk import Desk
from support.seaweedfs import BUCKET, S3Server

# The program saves a checkpoint, asks for another attempt, and then leaves the restored file as its artifact.
PROGRAM = """
[ -e model.pt ] || { yes | head -c $1 > model.pt; echo '{"step": 1, "score": 1}'; sleep 1; exit 75; }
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
        found = {name: measured(desk, "-m", "trialfleet", *command) for name, command in COMMANDS.items()}
        assert (desk.folder / "best/model.pt").stat().st_size == size
        return found | {"fsspec, put and get": measured(desk, "-c", PEER, "best/model.pt", f"{store}/peer")}


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--megabytes", type=int, default=1000)
    size, server = parser.parse_args().megabytes * 10**6, S3Server()
    os.environ |= server.env
    print("| store | command | MB with 1 byte | MB with the file | added | seconds |\n" + "| --- " * 6 + "|")
    with server:
        for name, store in (("folder", "store"), ("S3", f"s3://{BUCKET}/bench")):
            small, large = costs(store, 1), costs(store, size)
            for command, (seconds, peak) in large.items():
                base = small[command][1]
                print(f"| {name} | {command} | {base:.0f} | {peak:.0f} | {peak - base:.0f} | {seconds:.1f} |")


if __name__ == "__main__":
    main()
