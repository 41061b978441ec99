"""What a whole evaluation costs under each isolation, beside bare calls of the same program.

python benchmarks/sandbox.py [--repeats N] [--image IMAGE]
"""

import argparse
import statistics
import subprocess
import tempfile
import time
from pathlib import Path

from trialfleet_core.space.options import Option
from trialfleet_core.study.spec import StudySpec
from trialfleet_workers.evaluators.command import CommandEvaluator
from trialfleet_workers.plugins.context import Context, Slot
from trialfleet_workers.plugins.interfaces import EvaluateRequest
from trialfleet_workers.plugins.pinning import Pinning

PROGRAMS = {
    "echo": ["/bin/echo", '{"score": 1}'],
    "python": ["/usr/bin/python3", "-c", "import json; print(json.dumps(dict(score=1)))"],
}
BARE_BWRAP = [
    "bwrap",
    "--unshare-all",
    "--die-with-parent",
    "--ro-bind",
    "/",
    "/",
    "--proc",
    "/proc",
    "--dev",
    "/dev",
]
STUDY = {"name": "cost", "options": {"grid": {"x": [1]}}, "metrics": {"score": "max"}, "evaluator": {}}


class Blobs(dict):
    def read(self, digest):
        return self[digest]

    def parsed(self, digest, parse):
        return parse(self[digest])


def bare(command):
    return lambda: subprocess.run(command, input=b"{}", capture_output=True, check=True)


def evaluation(command, folder, **keys):
    evaluator = CommandEvaluator.parse({"command": command, **keys})
    pinning = Pinning(StudySpec.parse(STUDY), folder, "evaluator", (), None)
    data = evaluator.bind(pinning).data
    context = Context(Blobs(pinning.blobs), set(pinning.blobs), Slot(folder), data)
    context.prepared = evaluator.prepare(context)
    request = EvaluateRequest(Option.of({"x": 1}), ["score"], 1)

    def evaluate():
        outcome = evaluator.evaluate(request, context)
        assert outcome.status == "ok", outcome

    return evaluate


def median_milliseconds(ways, repeats):
    """The ways take turns, so that a change in the machine's load reaches them all."""
    times = {name: [] for name in ways}
    for _ in range(repeats + 1):
        for name, way in ways.items():
            began = time.perf_counter()
            way()
            times[name].append(1000 * (time.perf_counter() - began))
    return {name: statistics.median(taken[1:]) for name, taken in times.items()}


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--repeats", type=int, default=100)
    parser.add_argument("--image", help="also measure Podman, with this image, which needs python3")
    arguments = parser.parse_args()
    for label, command in PROGRAMS.items():
        with tempfile.TemporaryDirectory() as name:
            ways = {
                "bare": bare(command),
                "process": evaluation(command, Path(name)),
                "bare bwrap": bare([*BARE_BWRAP, *command]),
                "bubblewrap": evaluation(command, Path(name), isolation="bubblewrap"),
            }
            ms = median_milliseconds(ways, arguments.repeats)
            if image := arguments.image:
                ways = {
                    "bare podman": bare(["podman", "run", "--rm", "--network=none", image, *command]),
                    "podman": evaluation(command, Path(name), isolation="podman", image=image),
                }
                ms |= median_milliseconds(ways, max(arguments.repeats // 10, 3))
        print(f"{label}: " + ", ".join(f"{way} {taken:.1f} ms" for way, taken in ms.items()))
        print(f"  bubblewrap / bare bwrap: {ms['bubblewrap'] / ms['bare bwrap']:.2f}")
        added = ms["bubblewrap"] - ms["process"]
        print(f"  (bubblewrap - process) / bare bwrap: {added / ms['bare bwrap']:.2f}")


if __name__ == "__main__":
    main()
