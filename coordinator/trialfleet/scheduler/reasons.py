"""Why a run is waiting or has paused, in words that say what to do."""

from collections.abc import Sequence

from trialfleet.results.text import first_line, values
from trialfleet.scheduler.dispatch import Dispatch
from trialfleet.scheduler.killed import MAX_KILLS
from trialfleet_broker.interface import WorkerProblem
from trialfleet_core.protocol.tasks import Task
from trialfleet_core.protocol.usage import Usage
from trialfleet_core.study.spec import Budget

NO_WORKER = "no worker serves the "
"""The start of the waiting reason of a run that has attempts in a queue without a live worker."""
_MOST_NAMED = 5


def waiting_reason(run: str, dispatch: Dispatch, problems: Sequence[WorkerProblem]) -> str | None:
    unserved = dispatch.unserved_queues
    relevant = [one for one in problems if one.run == run or set(one.queues).intersection(unserved)]
    if reasons := [*map(_unserved_reason, unserved), *sorted(map(str, relevant))[:_MOST_NAMED]]:
        return "; ".join(reasons)
    if dispatch.killed.alone:
        return "a task was killed several times, so it is tried again while no other task is running"
    if dispatch.backlog.retrying and not dispatch.in_flight:
        return f"about to try again: {first_line(dispatch.last_error)}"
    return None


def _unserved_reason(queue: str) -> str:
    pool, _, name = queue.partition(".")
    if name:
        return f'{NO_WORKER}{pool} pool\'s queue "{name}" (start one with --queue {name})'
    return f"{NO_WORKER}{pool} pool"


def error_reason(run: str, dispatch: Dispatch) -> str | None:
    """Why errors make the run pause now, if they do."""
    killed = list(dispatch.killed.used_up.values())
    if not killed or (dispatch.killed.alone and not dispatch.blocking_error):
        return dispatch.blocking_error
    evaluations = [task for task in killed if task.job.action == "evaluate"]
    first = (evaluations or killed)[0]
    cause = f"gave no result in {MAX_KILLS} attempts: {dispatch.retries.last_kill[first.key]}"
    if not evaluations:
        return f"one {first.phase} task {cause}"
    names = list(dict.fromkeys(values(task.args["params"]) or task.args["option"] for task in evaluations))
    listed = ", ".join(f"({name})" for name in names[:_MOST_NAMED])
    more = f" and {len(names) - _MOST_NAMED} more" if len(names) > _MOST_NAMED else ""
    subject, it = ("the option", "it") if len(names) == 1 else ("each of the options", "them")
    in_python = " (in Python, `run.resume(accept_failed=True)`)" * (first.job.plugin.kind == "function")
    return (
        f"{subject} {listed}{more} {cause}. To record {it} as failed and go on, use "
        f"`trialfleet resume {run} --accept-failed`{in_python}; without the flag, `resume` tries {it} again"
    )


def budget_reason(limit: str, budget: Budget, committed: Usage) -> str:
    if limit == "minutes":
        problem = "is used up"
    else:
        counted = f"{getattr(committed, limit)} spent, reserved or unaccounted for"
        problem = f"does not cover the next task, with {counted}"
    return f"the budget {limit} = {getattr(budget, limit)} {problem}; raise it and run the study again"


def manual_reason(run: str, tasks: Sequence[Task]) -> str:
    """The reason for pausing when all that is left is for a person to do."""
    if measurements := sum(task.job.action == "evaluate" for task in tasks):
        return (
            f"waiting for {measurements} measurement{'s' * (measurements != 1)}: "
            f"`trialfleet ask {run}` lists them, and `trialfleet tell {run} FILE` takes the results"
        )
    return str(min(tasks, key=lambda task: task.position.replicate or 0).args["reason"]).replace("{run}", run)
