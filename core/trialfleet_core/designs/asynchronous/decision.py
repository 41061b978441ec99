"""One decision of an async search: the tasks that lead from the outcomes so far to the next picks."""

from collections.abc import Generator, Sequence
from dataclasses import dataclass
from typing import TypeAlias, TypeVar

from trialfleet_core.designs.asynchronous.comparisons import COMPARED_PICKS
from trialfleet_core.digests import Json, derive_seed, shuffled
from trialfleet_core.protocol.guidance import Answers, Guidance
from trialfleet_core.protocol.tasks import Task
from trialfleet_core.protocol.views import CompactView, View
from trialfleet_core.space.batches import shared_by
from trialfleet_core.space.options import Option

_SHORTLIST, _SHORTLIST_PER_PICK = 20, 4
"""A forecast is recorded for so many options, and so many more for each pick that is made from it."""

T = TypeVar("T")
Stages: TypeAlias = Generator[list[Task], list[Json], T]


@dataclass
class Choice:
    option: Option
    arm: str
    compared: bool
    control_of: list[str]


def decide(
    guidance: Guidance,
    memory: CompactView,
    controls: Sequence[CompactView],
    picks: int,
    secret: int,
    same_in_batch: Sequence[str] = (),
    like: Option | None = None,
) -> Stages[list[Choice]]:
    """Yield the tasks of each stage, take their values, and return at most `picks` choices.

    With `controls`, the first choices are a comparison. In it, the arms' tasks differ in their evidence only.
    All choices have the same values of `same_in_batch`, which are those of `like` if that is given.
    """
    views = shuffled([memory, *controls], derive_seed(secret, "turns"))
    tasks = guidance.reflect(views)
    reflected = list(zip(tasks, (yield tasks) if tasks else [], strict=True))
    if not same_in_batch or (picks == 1 and not like):
        return (yield from _choose(guidance, memory, controls, reflected, picks, secret))
    if not like:
        # If memory always set the shared values, its picks would be at its own best ones and a control's
        # would not, which favours memory even if it has learned nothing. So each arm is as likely to.
        leader = shuffled(views, derive_seed(secret, "leader"))[0].filling(same_in_batch, picks)
        forecasts = yield from _forecast(guidance, [leader], reflected, 1)
        [value] = yield [guidance.allocate(leader, forecasts, 1)]
        like = next(iter(leader.picked(value)), None)
    if like:
        own, *others = (view.sharing(shared_by(like, same_in_batch)) for view in (memory, *controls))
        if choices := (yield from _choose(guidance, own, others, reflected, picks, secret)):
            return choices
    # No option with those values is left, but the search is over only if there is no other either.
    return (yield from _choose(guidance, memory, [], reflected, 1, secret))


def _forecast(guidance: Guidance, views: Sequence[View], reflected: Answers, picks: int) -> Stages[Answers]:
    tasks = guidance.forecast(views, reflected, shortlist=[_SHORTLIST + _SHORTLIST_PER_PICK * picks, picks])
    return list(zip(tasks, (yield tasks), strict=True))


def _choose(
    guidance: Guidance, memory: View, controls: Sequence[View], reflected: Answers, picks: int, secret: int
) -> Stages[list[Choice]]:
    views, own = shuffled([memory, *controls], derive_seed(secret, "turns")), picks - len(controls)
    forecasts = yield from _forecast(guidance, views, reflected, own)
    compared = [guidance.allocate(view, forecasts, COMPARED_PICKS) for view in views] if controls else []
    needs_more = not controls or min(own, memory.size) > COMPARED_PICKS
    values = yield compared + ([guidance.allocate(memory, forecasts, own)] if needs_more else [])
    batches = {
        view.arm.name: view.picked(value) for view, value in zip(views, values[: len(compared)], strict=False)
    }
    choices = _comparison(batches, [view.arm.name for view in controls], secret) if controls else []
    chosen = {choice.option.id for choice in choices}
    plain = [option for option in memory.picked(values[-1]) if option.id not in chosen] if needs_more else []
    return (choices + [Choice(option, "memory", False, []) for option in plain])[:picks]


def _comparison(batches: dict[str, list[Option]], controls: Sequence[str], secret: int) -> list[Choice]:
    """Memory's whole batch, and of each control's batch one pick at a uniform position, in a random order."""
    if not all(batches.values()):
        return [Choice(option, "memory", False, []) for option in batches["memory"]]
    choices = {option.id: Choice(option, "memory", True, []) for option in batches["memory"]}
    for arm in controls:
        option = shuffled(batches[arm], derive_seed(secret, "position", arm))[0]
        choices.setdefault(option.id, Choice(option, arm, True, [])).control_of.append(arm)
    return shuffled(list(choices.values()), derive_seed(secret, "order"))
