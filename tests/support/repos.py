"""A small repository to evolve, with a scripted proposer and a hidden checker."""

import subprocess
import sys
import textwrap

CHECK = """
import json, os, random, sys, time
request = json.load(sys.stdin)
settings = dict(line.split("=") for line in open("knobs.txt").read().split())
if "crash" in settings:
    sys.exit("the candidate is broken")
if "killed" in settings:
    os.kill(os.getpid(), 9)
if "hang" in settings:
    time.sleep(600)
noise = random.Random(request["seed"]).gauss(0, float(settings.get("noise", 0)))
bonus = float(open("holdout/bonus.txt").read()) if os.path.exists("holdout/bonus.txt") else 0
print(json.dumps({"score": float(settings["value"]) + noise + bonus, "size": float(settings.get("size", 1))}))
"""

AGENT = """
import json, os, sys, time
request = json.load(sys.stdin)
turn = len(request["history"])
knobs = dict(line.split("=") for line in open("knobs.txt").read().split())
said = f"turn {turn}"
def save(**changes):
    open("knobs.txt", "w").write("".join(f"{k}={v}\\n" for k, v in {**knobs, **changes}.items()))
def write(path, text="x"):
    os.makedirs(os.path.dirname(path) or ".", exist_ok=True)
    open(path, "w").write(text)
"""


def git(folder, *arguments):
    identity = ["-c", "user.name=test", "-c", "user.email=test@localhost", "-c", "commit.gpgsign=false"]
    return subprocess.check_output(["git", *identity, "-C", folder, *arguments], text=True).strip()


def by_turn(*moves):
    """An agent that makes one of these moves in each round."""
    return f"exec({list(moves)!r}[turn])"


def evolving(desk, agent, isolation="bubblewrap", files=None, evaluator=None, proposer=None, **tables):
    """Commit a repository in the desk's folder, and return the tables of a study that evolves it."""
    tree = {"knobs.txt": "value=1\n", "README": "protected\n", "checks/bench.py": CHECK, **(files or {})}
    for name, text in tree.items():
        desk.write(name, text)
    git(desk.folder, "init", "-q", "-b", "main")
    git(desk.folder, "add", *tree)
    git(desk.folder, "commit", "-qm", "Start")
    desk.write("agent.py", AGENT + textwrap.dedent(agent) + '\nprint(json.dumps({"hypothesis": said}))')
    python = [sys.executable if isolation == "process" else "python3", "-S"]
    program = {"kind": "command", "isolation": isolation}
    design = tables.get("design", {})
    rounds = {} if design.get("kind") == "async" else {"batch": 1, "rounds": 1, "arms": ["memory"]}
    return {
        "options": None,
        "evolve": {"editable": ["knobs.txt", "extra/**"], "hidden": ["checks/**"]},
        "proposer": {**program, "command": [*python, "agent.py"], "files": ["agent.py"], **(proposer or {})},
        "evaluator": {**program, "command": [*python, "checks/bench.py"], **(evaluator or {})},
        **tables,
        "design": {**rounds, "confirm": {"repeats": 2}, **design},
    }


def candidates(desk, run):
    return [line for line in desk.export(run) if "candidate" in line]
