"""A `command` forecaster that sleeps for two seconds, and then forecasts from the nearest of 20 results."""

import json
import math
import sys
import time

request = json.load(sys.stdin)
time.sleep(2)
known = [(list(one["params"].values()), one["metrics"]["score"]) for one in request["evidence"][:20]]
forecasts = []
for option in request["options"]:
    point = list(option["params"].values())
    distance, score = min(((math.dist(point, other), score) for other, score in known), default=(1, 0))
    forecasts.append(
        {"option": option["option"], "metrics": {"score": [score - distance, score, score + distance]}}
    )
print(json.dumps({"forecasts": forecasts}))
