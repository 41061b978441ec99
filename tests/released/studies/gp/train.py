import json
import math
import os
import sys

request = json.load(sys.stdin)
with open(os.environ["STARTS"], "a") as starts:
    starts.write(f"evaluate {json.dumps(request, sort_keys=True)}\n")
params = request["params"]
loss = (math.log10(params["rate"]) + 2) ** 2 + abs(params["layers"] - 5) / 4 + params["dropout"]
print(json.dumps({"loss": round(loss + abs(params["momentum"] - 0.8) + (params["optimiser"] == "sgd"), 4)}))
