import os


def measure(params, seed):
    with open(os.environ["STARTS"], "a") as starts:
        starts.write(f"evaluate {sorted(params.items())} {seed}\n")
    return len(params["solvent"]) + (params["celsius"] or 0) + params["stirred"] + seed % 10 / 8
