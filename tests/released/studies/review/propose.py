import json
import os
import sys

request = json.load(sys.stdin)
with open(os.environ["STARTS"], "a") as starts:
    starts.write(f"propose {request['seed']} {len(request['history'])}\n")
step = request["seed"] % 7 - 1
with open("value.txt") as file:
    value = int(file.read())
with open("value.txt", "w") as file:
    file.write(f"{value + step}\n")
print(json.dumps({"hypothesis": f"Add {step}"}))
