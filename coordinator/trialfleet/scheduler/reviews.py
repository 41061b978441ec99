"""Settling the reviews of a run that evolves a repository. The CLI and the Python API share this."""

from trialfleet.ledger.store import Ledger
from trialfleet.results.history import History
from trialfleet_core.designs.evolve.candidates import Candidate
from trialfleet_core.designs.evolve.lineage import open_reviews
from trialfleet_core.designs.evolve.review import review_task
from trialfleet_core.digests import Json
from trialfleet_core.errors import BadInput, suggestion


def awaiting_review(history: History) -> list[Candidate]:
    """The best first. If there are none, raise `BadInput`."""
    if not (reviews := open_reviews(history.picks, history.plan.metrics)):
        raise BadInput(f"{history.row.id} has nothing that awaits review")
    return reviews


def described(history: History) -> list[Json]:
    """What awaits review, each with its diff and the metrics before and after it."""
    return [
        {
            "name": one.name,
            "hypothesis": one.hypothesis,
            "why": one.why,
            "before": one.retest.incumbent,
            "after": one.retest.metrics,
            "patch": history.payload(one.patch).decode(),
        }
        for one in open_reviews(history.picks, history.plan.metrics)
        if one.retest and one.patch
    ]


def settle(ledger: Ledger, history: History, candidate: str | None) -> None:
    """Approve the candidate with this name or option id, or none, and queue the run again."""
    row, reviews = history.row, awaiting_review(history)
    task = review_task(reviews)
    if row.state != "paused" or row.reason != task.args["reason"].replace("{run}", row.id):
        raise BadInput(
            f"{row.id} is {row.state}; reviews are settled when it has paused at the end of its search"
        )
    chosen = next((one.name for one in reviews if candidate in (one.name, one.option.id)), None)
    if candidate is not None and chosen is None:
        hint = suggestion(str(candidate), [one.name for one in reviews])
        raise BadInput(f'no candidate "{candidate}" awaits review{hint}')
    ledger.ask(row.id, "tell", {"results": {task.key: {"approved": chosen}}})
