"""The agent's tools. Each reads its arguments as JSON on standard input, and prints its result."""

import json
import sys

GRAMS = {"bolt": 17, "bracket": 240, "hinge": 95, "washer": 3}
TOOLS = {"weight": lambda part: GRAMS[part], "add": lambda numbers: sum(map(float, numbers))}

print(TOOLS[sys.argv[1]](**json.load(sys.stdin)))
