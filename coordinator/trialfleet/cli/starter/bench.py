"""Measure one option: read its parameters from standard input, and print its metrics as the last line."""

import json
import lzma
import os
import sys

params = json.load(sys.stdin)["params"]
with open(os.path.join(os.path.dirname(os.__file__), "argparse.py"), "rb") as source:
    corpus = source.read()

settings = {
    "id": lzma.FILTER_LZMA2,
    "dict_size": 2**18,
    "lc": params["lc"],
    "lp": params["lp"],
    "pb": params["pb"],
    "mode": getattr(lzma, f"MODE_{params['mode'].upper()}"),
    "mf": getattr(lzma, f"MF_{params['finder'].upper()}"),
    "nice_len": params["nice_len"],
}
print(json.dumps({"bytes": len(lzma.compress(corpus, filters=[settings]))}))
