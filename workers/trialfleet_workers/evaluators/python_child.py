"""Calls the function of a `python` evaluator, and prints what it returns as JSON.

This text is run with `-c` by the study's interpreter, which may be as old as 3.7 and has no trialfleet.
"""

from __future__ import annotations

import importlib
import inspect
import json
import os
import sys
import traceback
from typing import Any


def load(folder: str, module: str, name: str) -> Any:
    sys.path[:1] = [os.path.abspath(folder), os.getcwd()]
    found = importlib.import_module(module)
    for part in name.split("."):
        found = getattr(found, part)
    return found


def call_function(function: Any, request: dict[str, Any]) -> Any:
    """Pass the parameters as one dict, or by keyword if the function's first argument is one of them."""
    params = request["params"]
    extras = {"seed": request["seed"], "cases": request.get("cases", "search")}
    arguments = inspect.signature(function).parameters
    wanted = {name: value for name, value in extras.items() if name in arguments}
    first = next(iter(arguments.values()), None)
    if first and first.kind < first.KEYWORD_ONLY and first.name not in {**params, **extras}:
        return function(params, **wanted)
    return function(**{**wanted, **params})


def to_builtin(value: Any) -> Any:
    """Convert a NumPy or PyTorch scalar to a built-in number, and anything else to text."""
    for convert in (lambda: value.item(), lambda: float(value)):
        try:
            return convert()
        except Exception:
            continue
    return str(value)[:4000]


def main() -> None:
    request = json.load(sys.stdin)
    # Whatever the function prints, from C or at exit too, goes to standard error.
    replies = os.fdopen(os.dup(1), "w")
    os.dup2(2, 1)
    sys.stdout = sys.stderr
    *target, program = sys.argv[1:]
    del sys.argv[1:]
    try:
        function = load(*target)
    except Exception:
        traceback.print_exc()
        print(json.dumps({"unloadable": True}), file=replies, flush=True)
        sys.exit(1)
    if program:  # OpenEvolve's evaluators take the path of the program.
        returned = function(os.path.abspath(program))
        returned = getattr(returned, "metrics", returned)
    else:
        returned = call_function(function, request)
    if hasattr(returned, "keys"):
        returned = {key: returned[key] for key in returned.keys() if isinstance(key, str)}  # noqa: SIM118
    print(json.dumps({"returned": returned}, default=to_builtin, skipkeys=True), file=replies, flush=True)


if __name__ == "__main__":
    main()
