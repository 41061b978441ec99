"""A small training job that leaves files, and studies of it."""

ASYNC = {"kind": "async", "evaluations": 4, "sample": 4}
# It is a shell script so that it starts quickly, and runs in every sandbox.
TRAIN = """
mkdir -p "$TRIALFLEET_OUT/plots"
printf 'model %s' "$1" > "$TRIALFLEET_OUT/model.pt"
printf 'plot %s' "$1" > "$TRIALFLEET_OUT/plots/loss.png"
echo "trained $1"
echo "{\\"score\\": $1}"
"""
# It stops in its third epoch for good, unless it has resumed from the second.
GENERATOR = """
import pathlib, time

def train(x):
    checkpoint = pathlib.Path("last.ckpt")
    done = int(checkpoint.read_text()) if checkpoint.exists() else 0
    if not done:
        yield 1
    for epoch in range(max(done + 1, 2), 5):
        checkpoint.write_text(str(epoch))
        yield epoch
        while epoch == 2:
            print("waiting in epoch 3")
            time.sleep(0.2)
    pathlib.Path("model.pt").write_text(f"started after {done}")
"""


def training(desk, script=TRAIN, levels=4, design=ASYNC, evaluator=None, **tables):
    """The tables for `desk.run` or `desk.study`. The option with the highest x is the best."""
    desk.write("train.sh", script)
    keys = {"kind": "command", "command": ["sh", "train.sh", "{x}"], "files": ["train.sh"]}
    keys |= {"artifacts": ["model.pt", "plots/*.png"], **(evaluator or {})}
    return {
        "options": {"grid": {"x": list(range(1, levels + 1))}},
        "design": design,
        "evaluator": {key: value for key, value in keys.items() if value is not None},
        **tables,
    }


def stored(folder):
    """The contents of every file in a store."""
    return sorted(path.read_bytes().decode() for path in folder.rglob("*") if path.is_file())


def files_of(*xs):
    return sorted(f"{kind} {x}" for x in xs for kind in ("model", "plot"))
