"""Why a run is waiting or has paused, in words that say what to do."""

from collections.abc import Sequence

from trialfleet.scheduler.dispatch import Dispatch
from trialfleet_core.protocol.tasks import Task
from trialfleet_core.protocol.usage import Usage
from trialfleet_core.study.spec import Budget


def waiting_reason(dispatch: Dispatch) -> str | None:
    unserved = sorted(
        queue for queue, sent in dispatch.in_flight.in_queue.items() if sent and not dispatch.slots(queue)
    )
    if unserved:
        return "; ".join(map(unserved_reason, unserved))
    if dispatch.backlog.retrying and not dispatch.in_flight:
        return f"about to try again: {dispatch.last_error}"
    return None


def unserved_reason(queue: str) -> str:
    pool, _, name = queue.partition(".")
    if name:
        return f'no worker serves the {pool} pool\'s queue "{name}" (start one with --queue {name})'
    return f"no worker serves the {pool} pool"


def budget_reason(limit: str, budget: Budget, committed: Usage) -> str:
    if limit == "minutes":
        problem = "is used up"
    else:
        counted = f"{getattr(committed, limit)} spent, reserved or unaccounted for"
        problem = f"does not cover the next task, with {counted}"
    return f"the budget {limit} = {getattr(budget, limit)} {problem}; raise it and run the study again"


def people_reason(run: str, tasks: Sequence[Task]) -> str:
    """The reason when only tasks that a person does are left."""
    if measurements := sum(task.job.action == "evaluate" for task in tasks):
        return (
            f"waiting for {measurements} measurement{'s' * (measurements != 1)}: "
            f"`trialfleet ask {run}` lists them, and `trialfleet tell {run} FILE` takes the results"
        )
    return str(min(tasks, key=lambda task: task.position.replicate or 0).args["reason"]).replace("{run}", run)
