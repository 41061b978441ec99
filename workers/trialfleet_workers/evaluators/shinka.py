"""What ShinkaEvolve's evaluators leave beside their metrics: whether the program is correct, and feedback."""

import json
import posixpath
from pathlib import Path

from trialfleet_core.digests import Json
from trialfleet_workers.evaluators import metrics_file
from trialfleet_workers.evaluators.values import Reduction

VERDICT_FILE = "correct.json"


def verdict_file(name: str) -> str | None:
    """The file that goes with the metrics file `name`, if that may be ShinkaEvolve's."""
    folder, base = posixpath.split(name)
    return posixpath.join(folder, VERDICT_FILE) if base == "metrics.json" else None


def error_in(out: Path, name: str) -> str | None:
    """Why the program is not correct, if it is not. Its `combined_score` is then 0, or not to be trusted."""
    verdict = (file := verdict_file(name)) and metrics_file.read(out, file, Reduction({}))
    if not verdict or verdict.get("correct") is not False:
        return None
    return str(verdict.get("error") or "no error was given")


def notes_in(values: Json) -> str | None:
    """Its `text_feedback` and its `public` values. The `private` ones are not for the proposer."""
    if "combined_score" not in values:
        return None
    feedback = values.get("text_feedback") or []
    lines = [str(one) for one in (feedback if isinstance(feedback, list) else [feedback])]
    for name, value in values.items():
        if name.startswith("public."):
            text = value if isinstance(value, str) else json.dumps(value)
            lines.append(f"{name.removeprefix('public.')}: {text}")
    return "\n".join(lines) or None
