"""Fitting a proposer's feedback into the room that a prompt has left, and explaining its keys to a model."""

from collections.abc import Callable
from typing import Any

from trialfleet_core.designs.evolve.feedback import worst_first
from trialfleet_core.digests import Json
from trialfleet_core.protocol.cases import Case, clipped
from trialfleet_workers.proposers.interface import ProposeRequest

Size = Callable[[Json], int]

_TEXT_LIMITS = (16_000, 8000, 4000, 2000, 1000, 500, 200)
_MEANINGS = {
    "notes": "`notes` is what the evaluator said of the present files.",
    "cases": "`cases` has their score on each case, where higher is better; look for what the worst cases "
    "have in common. An experiment lists only the cases that it changed, with the score `before`.",
    "blocks": "In the files that `blocks` lists, change only the lines between EVOLVE-BLOCK-START and "
    "EVOLVE-BLOCK-END.",
    "focus": "Work on the cases in `focus`.",
    "examples": "`examples` are good experiments from `history` to take ideas from.",
    "siblings": "`siblings` are experiments under way beside yours, with a null hypothesis until that is "
    "known. Try something that they are unlikely to, and the more of them there are, the less obvious.",
    "second_parent": "`second_parent` made another gain, whose `diff` conflicts with the present files. "
    "Your change is to combine the two.",
}


def explained(data: Json) -> str:
    """A sentence for each optional key that has a value in `data`."""
    return " ".join(meaning for key, meaning in _MEANINGS.items() if data.get(key))


def fitted_details(request: ProposeRequest, room: int, size: Size) -> Json:
    """The request's details in `room`. Long texts are shortened first, and then the best cases left out."""
    details = dict(request.details)
    room -= size({"": explained(details)})
    while (fitted := shrunk(details, room, size)) is None:
        cases = details.get("cases", {})
        if len(cases) > 1:
            order = worst_first({name: Case(case["score"]) for name, case in cases.items()})
            order.sort(key=lambda name: name not in details.get("focus", ()))
            details["cases"] = {name: cases[name] for name in order[: len(cases) // 2]}
            details["cases_left_out"] = details.get("cases_left_out", 0) + len(cases) - len(cases) // 2
        elif details:
            del details[max(details, key=lambda key: size({key: details[key]}))]
        else:
            return {}
    return fitted


def shrunk(value: Json, room: int, size: Size) -> Json | None:
    """`value`, with its texts shortened as little as makes it fit, or `None` if that is not enough."""
    if size(value) <= room:
        return value
    shorter = (_with_texts_clipped(value, limit) for limit in _TEXT_LIMITS)
    return next((one for one in shorter if size(one) <= room), None)


def _with_texts_clipped(value: Any, limit: int) -> Any:
    if isinstance(value, dict):
        return {key: _with_texts_clipped(one, limit) for key, one in value.items()}
    if isinstance(value, list | tuple):
        return [_with_texts_clipped(one, limit) for one in value]
    return clipped(value, limit) if isinstance(value, str) else value
