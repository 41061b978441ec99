"""Reviews. They are asked for after every lineage has ended, so that an unattended run does not stall."""

from collections.abc import Sequence

from trialfleet_core.designs.evolve.candidates import Candidate, candidates_in
from trialfleet_core.designs.evolve.decisions import Decision, Ruling
from trialfleet_core.designs.evolve.lineage import ancestry, open_reviews
from trialfleet_core.protocol.evaluations import Evaluation
from trialfleet_core.protocol.lane import Lane, Steps
from trialfleet_core.protocol.tasks import HOLD, Position, Task
from trialfleet_core.study.spec import Metric


def review_task(reviews: Sequence[Candidate]) -> Task:
    """Its answer is `{"approved": NAME}`, or null in place of the name to decline them all."""
    reason = (
        f"{len(reviews)} gain{'s await' if len(reviews) > 1 else ' awaits'} review; "
        "`trialfleet approve {run}` shows what to choose from"
    )
    args = {"reason": reason, "reviews": {one.name: one.key for one in reviews}}
    return Task(HOLD, Position("review"), ["review", None], args)


def settle_reviews(lane: Lane, picks: Sequence[Evaluation], metrics: Sequence[Metric]) -> Steps[None]:
    """Approving a candidate keeps it and those that it was built on. The other open reviews are declined."""
    if not (reviews := open_reviews(picks, metrics)):
        return
    tasks = [review_task(reviews)]
    results = yield from lane.work(tasks)
    settled = {one.name: one for one in reviews}
    for chosen in (one for one in candidates_in(picks) if one.name == results[0].value["approved"]):
        for one in ancestry(chosen, picks):
            if one.decision != Decision.KEEP:
                one.decide(Ruling(Decision.KEEP, f"{one.why}; approved on review"))
                settled[one.name] = one
        chosen.approved = True
    for one in reviews:
        if one.decision != Decision.KEEP:
            one.decide(Ruling(Decision.REJECT, f"{one.why}; declined on review"))
    output = {"decisions": [one.details() for one in settled.values()]}
    yield from lane.commit("review", None, output, tasks, results)
