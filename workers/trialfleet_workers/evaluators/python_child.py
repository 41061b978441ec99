"""Calls the function of a `python` evaluator, and prints what it yields and returns as JSON.

This text is run with `-c` by the study's interpreter, which may be as old as 3.7 and has no trialfleet.
"""

from __future__ import annotations

import importlib
import importlib.util
import inspect
import json
import os
import signal
import stat
import sys
import time
import traceback
import types
from functools import partial
from pathlib import Path
from typing import Any, TextIO

_MAX_WAIT_SECONDS = 30


class Terminated(BaseException):
    """Raised in a generator on SIGTERM, so that its `finally` blocks can save its work."""


def load(folder: str, module: str, name: str) -> Any:
    sys.path[:1] = [os.path.abspath(folder), os.getcwd()]
    found = importlib.import_module(module)
    for part in filter(None, name.split(".")):
        found = getattr(found, part)
    return found


def call_function(function: Any, request: dict[str, Any]) -> Any:
    """Pass the parameters as one dict, or by keyword if the function's first argument is one of them."""
    params = request["params"]
    extras = {"seed": request["seed"], "cases": request.get("cases", "search")}
    arguments = inspect.signature(function).parameters
    wanted = {name: value for name, value in extras.items() if name in arguments}
    if "only" in request and "only" in arguments:
        wanted["only"] = request["only"]
    first = next(iter(arguments.values()), None)
    # An argument that has a default and is followed by a parameter stands for one that is inactive.
    inactive = first and first.default is not first.empty and (params.keys() - extras) & arguments.keys()
    if first and first.kind < first.KEYWORD_ONLY and first.name not in {**params, **extras} and not inactive:
        return function(params, **wanted)
    return function(**{**wanted, **params})


def with_out(function: Any, params: dict[str, Any]) -> Any:
    """Give the output folder to a function that requires `out` after its first argument."""
    later = list(inspect.signature(function).parameters.values())[1:]
    if "out" not in params and any(one.name == "out" and one.default is one.empty for one in later):
        return partial(function, out=Path(os.environ["TRIALFLEET_OUT"]))
    return function


def to_builtin(value: Any) -> Any:
    """Convert a NumPy or PyTorch scalar to a built-in number, and anything else to text."""
    for convert in (lambda: value.item(), lambda: float(value)):
        try:
            return convert()
        except Exception:
            continue
    return str(value)[:4000]


def send(replies: TextIO, key: str, value: Any, **more: Any) -> None:
    if hasattr(value, "keys"):
        value = {name: value[name] for name in value.keys() if isinstance(name, str)}  # noqa: SIM118
    replies.write(json.dumps({**more, key: value}, default=to_builtin, skipkeys=True) + "\n")
    replies.flush()


def run_steps(generator: Any, request: dict[str, Any], replies: TextIO) -> Any:
    """Send what the generator yields. Return what it returns, or else its last yield."""
    rungs, step, last = set(request.get("rungs", ())), request.get("steps_done", 0), None
    while True:
        try:
            last = next(generator)
        except StopIteration as end:
            return last if end.value is None else end.value
        step += 1
        before = os.fstat(0) if step in rungs else None
        send(replies, "yielded", last, step=step)
        if before and stat.S_ISREG(before.st_mode):
            # The worker appends to standard input once it knows that the evaluation is not pruned.
            deadline = time.monotonic() + _MAX_WAIT_SECONDS
            while os.fstat(0).st_size == before.st_size and time.monotonic() < deadline:
                time.sleep(0.002)


def run_generator(generator: Any, request: dict[str, Any], replies: TextIO) -> Any:
    """On SIGTERM, close the generator and then end by that signal, as any other function would."""
    own = os.getpid()

    def interrupt(number: int, frame: Any) -> None:
        signal.signal(number, signal.SIG_DFL)
        if os.getpid() != own:  # A forked child, such as a data loader, inherits this handler.
            os.kill(os.getpid(), number)
        raise Terminated

    if signal.getsignal(signal.SIGTERM) == signal.SIG_DFL:
        signal.signal(signal.SIGTERM, interrupt)
    try:
        return run_steps(generator, request, replies)
    except Terminated:
        generator.close()
        os.kill(os.getpid(), signal.SIGTERM)


def provide_evaluation_result() -> None:
    """Many evaluators import OpenEvolve only for the class that holds their metrics and artifacts."""

    class EvaluationResult:
        def __init__(self, metrics: Any, artifacts: Any = None) -> None:
            self.metrics, self.artifacts = metrics, artifacts or {}

    for name in ("openevolve", "openevolve.evaluation_result"):
        sys.modules[name] = types.ModuleType(name)
        vars(sys.modules[name]).update(EvaluationResult=EvaluationResult)


def openevolve_stages(module: Any, program: str, settings: dict[str, Any]) -> Any:
    """Yield the score of each stage that another follows. Return the metrics, with the artifacts as notes."""
    metrics: dict[str, Any] = {}
    artifacts: dict[str, Any] = {}

    def run(function: Any) -> bool:
        """Return whether it reported an error, after which no earlier stage's score may stand for its own."""
        result = function(program)
        given = getattr(result, "metrics", result)
        own = dict(given if hasattr(given, "keys") else zip(settings["metrics"], [given]))  # noqa: B905
        failed = isinstance(own.get("error"), str) and own["error"] != ""
        if failed:
            metrics.clear()
        metrics.update(own)
        artifacts.update(getattr(result, "artifacts", None) or {})
        return failed

    stages: list[Any] = []
    while settings["cascade"] and hasattr(module, f"evaluate_stage{len(stages) + 1}"):
        stages.append(getattr(module, f"evaluate_stage{len(stages) + 1}"))
    *gates, last = stages if len(stages) > 1 else [*stages, module.evaluate]
    for index, stage in enumerate(gates):
        run(stage)
        score = stage_score(metrics)
        yield {"stage_score": score}
        if any(not score >= bar for bar in settings["bars"][index : index + 1]):
            reason = f"it scored {score:.6g} in stage {index + 1}, and needed {settings['bars'][index]:.6g}"
            return {"stopped": reason, "notes": as_notes(metrics, artifacts)}
    failed = run(last)
    absent = [one for one in settings["metrics"] if one not in metrics and one.split(".")[0] not in metrics]
    if absent and not failed and last is not module.evaluate:
        run(module.evaluate)
    return {"values": metrics, "notes": as_notes(metrics, artifacts)}


def stage_score(metrics: dict[str, Any]) -> float:
    """As OpenEvolve has it: `combined_score`, or else the mean of the numbers other than `error`."""
    values = {
        name: value if isinstance(value, (int, float, str)) else to_builtin(value)
        for name, value in metrics.items()
    }
    numbers = {k: v for k, v in values.items() if isinstance(v, (int, float)) and not isinstance(v, bool)}
    numbers.pop("error", None)
    return float(numbers.get("combined_score", sum(numbers.values()) / max(len(numbers), 1)))


def as_notes(metrics: dict[str, Any], artifacts: dict[str, Any]) -> str | None:
    texts = {name: metrics[name] for name in ("notes", "error") if isinstance(metrics.get(name), str)}
    for name, value in artifacts.items():
        if isinstance(value, bytes):
            value = f"({len(value):,} bytes)" if b"\0" in value else value.decode(errors="replace")
        texts[name] = value
    return "\n".join(f"{name}: {text}" for name, text in texts.items()) or None


def main() -> None:
    request = json.load(sys.stdin)
    # Whatever the function prints, from C or at exit too, goes to standard error.
    replies = os.fdopen(os.dup(1), "w")
    os.dup2(2, 1)
    sys.stdout = sys.stderr
    *target, program = sys.argv[1:]
    del sys.argv[1:]
    if "openevolve" in request and not importlib.util.find_spec("openevolve"):
        provide_evaluation_result()
    try:
        function = load(*target)
    except Exception:
        traceback.print_exc()
        print(json.dumps({"unloadable": True}), file=replies, flush=True)
        sys.exit(1)
    if "openevolve" in request:
        returned = openevolve_stages(
            load(target[0], target[1], ""), os.path.abspath(program), request["openevolve"]
        )
    elif program:  # The first version of the `openevolve` evaluator read only the metrics.
        returned = function(os.path.abspath(program))
        returned = getattr(returned, "metrics", returned)
    else:
        returned = call_function(with_out(function, request["params"]), request)
    if inspect.isgenerator(returned):
        returned = run_generator(returned, request, replies)
    send(replies, "returned", returned)


if __name__ == "__main__":
    main()
