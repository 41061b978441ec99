"""Check the protocol against a real OpenAI-compatible server: a small study, a gateway evaluation, a replay.

It shows that requests, schemas, seeds and usage counts work there. It is no evidence about any model.
"""

import argparse
import json
import os
import shutil
import subprocess
import sys
import tempfile
from pathlib import Path

import openai

from trialfleet.ledger.store import Ledger

FORECASTING = """
name = "forecasting"
options.grid = {{ x = [1, 2, 3, 4], y = [1, 2] }}
metrics.score = "max"
design = {{ sample = 3, batch = 1, rounds = 1 }}
budget.model_calls = 40
evaluator = {{ kind = "table", file = "table.csv" }}

[forecaster]
kind = "llm"
shortlist = 2
chunk = 1
{model}
"""

GATEWAY = """
name = "gateway"
options.grid = {{ topic = ["rain", "bread"] }}
metrics = {{ letters = "max", tokens = "min" }}
design = {{ sample = 2, rounds = 0 }}

[evaluator]
kind = "command"
command = ["python3", "ask.py"]
files = ["*.py"]
isolation = "{isolation}"

[gateway]
model_calls = 1

[gateway.models.checked]
{model}
"""

ASK = """
import json, sys, score
topic = json.load(sys.stdin)["params"]["topic"]
reply = score.chat("checked", [{"role": "user", "content": f"Say one short sentence about {topic}."}])
print(json.dumps({"letters": len(reply)}))
"""


def trialfleet(folder, *arguments):
    env = {name: value for name, value in os.environ.items() if not name.startswith("TRIALFLEET_")}
    command = [sys.executable, "-m", "trialfleet", *arguments]
    done = subprocess.run(command, cwd=folder, env=env, capture_output=True, text=True)
    if done.returncode:
        sys.exit(f"FAILED: trialfleet {' '.join(arguments)}\n{done.stderr}{done.stdout}")
    return done.stdout


def check(folder, name, study):
    """Run a study, and hold each attempt's reported usage against what was reserved for it."""
    (folder / f"{name}.toml").write_text(study)
    summary = json.loads(trialfleet(folder, "run", f"{name}.toml", "--json", "--workers", "1"))
    trialfleet(folder, "verify", name)
    with Ledger(f"sqlite:///{folder}/.trialfleet/ledger.db") as ledger:
        attempts = [attempt for attempt in ledger.attempts(summary["run"]) if attempt.cost.model_calls]
    for attempt in attempts:
        left = attempt.reserved - attempt.cost
        if left.input_tokens < 0 or left.output_tokens < 0:
            sys.exit(f"FAILED: the server used {attempt.cost}, but {attempt.reserved} was reserved")
    spent, invalid = summary["spent"], sum(arm["invalid_replies"] for arm in summary["spent_by_arm"].values())
    print(
        f"{name}: finished and verified; {summary['evaluations']} evaluations, {spent['model_calls']} calls, "
        f"{invalid} invalid, {spent['tokens']:,} tokens, none over its reservation; "
        f"served: {summary['models']}"
    )


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("url", help="such as http://127.0.0.1:8080/v1; a key is read from OPENAI_API_KEY")
    parser.add_argument("--model", help="default: the first that the server lists")
    parser.add_argument("--max-output-tokens", type=int, default=400)
    parser.add_argument("--isolation", default="bubblewrap", choices=["bubblewrap", "process"])
    given = parser.parse_args()
    try:
        client = openai.OpenAI(base_url=given.url, api_key=os.environ.get("OPENAI_API_KEY") or "none")
        name = given.model or client.models.list().data[0].id
    except openai.OpenAIError as error:
        sys.exit(f"FAILED: {given.url} does not list its models ({type(error).__name__}); try --model")
    keys = {"model": name, "base_url": given.url, "max_output_tokens": given.max_output_tokens}
    model = "\n".join(f"{key} = {json.dumps(value)}" for key, value in keys.items())

    with tempfile.TemporaryDirectory() as temporary:
        folder = Path(temporary)
        rows = (f"{x},{y},{10 * x + y}" for x in range(1, 5) for y in (1, 2))
        (folder / "table.csv").write_text("\n".join(["x,y,score", *rows]))
        (folder / "ask.py").write_text(ASK)
        shutil.copy(Path(__file__).parents[2] / "examples" / "prompts" / "score.py", folder)
        check(folder, "forecasting", FORECASTING.format(model=model))
        check(folder, "gateway", GATEWAY.format(model=model, isolation=given.isolation))
        print("replay:", trialfleet(folder, "replay", "gateway").splitlines()[-1])
    print("The protocol check passed. It says nothing about how well the model forecasts.")


if __name__ == "__main__":
    main()
