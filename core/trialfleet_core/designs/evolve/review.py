"""Settling reviews. They wait until every lineage has ended, so that no night is lost to a question."""

from collections.abc import Sequence

from trialfleet_core.designs.evolve.decisions import Decision
from trialfleet_core.designs.evolve.lineage import ancestry, lineages, open_reviews
from trialfleet_core.protocol.evaluations import Evaluation
from trialfleet_core.protocol.lane import Lane, Steps
from trialfleet_core.protocol.tasks import HOLD, Task
from trialfleet_core.study.spec import Metric


def review_task(reviews: Sequence[Evaluation]) -> Task:
    """Its answer is `{"approved": NAME}`, or null in place of the name to decline them all."""
    reason = (
        f"{len(reviews)} gain{'s await' if len(reviews) > 1 else ' awaits'} review; "
        "`trialfleet approve {run}` shows what to choose from"
    )
    return Task(
        HOLD, ["review", None], {"reason": reason, "reviews": {r.extra["candidate"]: r.key for r in reviews}}
    )


def settle_reviews(lane: Lane, lines: Sequence[Evaluation], metrics: Sequence[Metric]) -> Steps[None]:
    """Approving a candidate keeps it and those that it was built on. The other open reviews are declined."""
    if not (reviews := open_reviews(lines, metrics)):
        return
    tasks = [review_task(reviews)]
    results = yield from lane.work(tasks)
    settled = {line.extra["candidate"]: line.extra for line in reviews}
    for extra in settled.values():
        extra |= {"decision": Decision.REJECT.value, "why": f"{extra['why']}; declined on review"}
    for lineage in lineages(lines):
        for chosen in (line for line in lineage if line.extra["candidate"] == results[0].value["approved"]):
            for line in ancestry(chosen, lineage):
                if line.extra["decision"] != Decision.KEEP:
                    why = line.extra["why"].removesuffix("; declined on review")
                    line.extra |= {"decision": Decision.KEEP.value, "why": f"{why}; approved on review"}
                    settled[line.extra["candidate"]] = line.extra
            chosen.extra["approved"] = True
    yield from lane.commit("review", None, {"decisions": list(settled.values())}, tasks, results)
