"""Put the plug-in on trial: does it learn from evidence?"""

import trialfleet


def distance(x: int, y: int) -> float:
    return (x - 13) ** 2 + (y - 6) ** 2


study = trialfleet.Study(
    name="nearest",
    options={"grid": {"x": range(20), "y": range(20)}},
    metrics={"distance": "min"},
    design={"sample": 8, "batch": 3, "rounds": 2, "replicates": 8},
    forecaster={"kind": "nearest", "neighbours": 2},
    evaluator=distance,
)
run = trialfleet.run(study)
print(run.best["params"], run.verdict["result"])
