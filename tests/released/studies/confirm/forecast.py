import json
import os
import sys

question = json.load(sys.stdin)
with open(os.environ["STARTS"], "a") as starts:
    starts.write(f"forecast {question['seed']} {' '.join(seen['option'] for seen in question['evidence'])}\n")
measured = [seen for seen in question["evidence"] if seen["status"] == "ok"]


def quantiles(option, metric):
    def distance(seen):
        return sum(abs(value - seen["params"][name]) for name, value in option["params"].items())

    middle = min(measured, key=distance)["metrics"][metric] if measured else 5
    # Each option gets its own offset, so that no pick depends on a tie.
    middle += int(option["option"][:4], 16) / 2**15
    return [middle - 4, middle, middle + 4]


forecasts = [
    {"option": option["option"], "metrics": {name: quantiles(option, name) for name in ("score", "cost")}}
    for option in question["options"]
]
print(json.dumps({"forecasts": forecasts}))
