"""A whole run: the study, its replicates, confirmation and the verdict."""

from collections.abc import Callable

from trialfleet_core.designs.confirm import confirm
from trialfleet_core.designs.evolve.evolution import Evolution
from trialfleet_core.designs.evolve.review import settle_reviews
from trialfleet_core.designs.findings import conclude
from trialfleet_core.designs.rounds.replicate import Replicate
from trialfleet_core.designs.rounds.search import search
from trialfleet_core.digests import Json, digest, encode
from trialfleet_core.errors import TrialfleetError
from trialfleet_core.protocol.jobs import Jobs, prepare_job
from trialfleet_core.protocol.lane import Commit, Fork, Lane, Steps
from trialfleet_core.protocol.plan import PROTOCOL, Plan
from trialfleet_core.protocol.receipts import Entry
from trialfleet_core.protocol.tasks import Task
from trialfleet_core.protocol.views import read_evidence
from trialfleet_core.space.space import Space


def study_commit(plan: Plan) -> Commit:
    """The first receipt: its input is the plan, and its output lists everything that was pinned."""
    pinned = {
        name for name in (plan.space, plan.catalogue, plan.memory, plan.evolve and plan.evolve.tree) if name
    }
    pinned.update(name for _, plugin in plan.plugins for name in plugin.needs)
    sealed = {file["digest"] for file in plan.evaluator.sealed.values()} - pinned
    given, made = plan.encode(), encode({"payloads": sorted(pinned), "sealed": sorted(sealed)})
    entry = Entry("study", None, None, digest(given), digest(made))
    return Commit(entry, {entry.input: given, entry.output: made})


def trial(plan: Plan, read: Callable[[str], bytes]) -> Steps[None]:
    """The run's own lane. `read` gives the bytes that a digest in the plan stands for."""
    if plan.protocol != PROTOCOL:
        raise TrialfleetError(f"the run follows protocol {plan.protocol}, and this release has {PROTOCOL}")
    first = study_commit(plan)
    yield first
    lane = Lane(None, [first.entry.output])
    jobs = Jobs(plan, (yield from _prepare(plan, lane)))

    lanes = [Lane(replicate, lane.after) for replicate in range(plan.design.replicates)]
    if plan.space:
        space, memory = (
            Space.decode(read(plan.space)),
            read_evidence(read(plan.memory)) if plan.memory else [],
        )
        found = yield Fork([search(Replicate(plan, jobs, each), space, memory) for each in lanes])
    else:
        found = yield Fork([Evolution(plan, jobs, each).steps() for each in lanes])
    evaluations = [evaluation for replicate in found for evaluation in replicate]
    lane.after = [output for each in lanes for output in each.after]
    yield from settle_reviews(lane, evaluations, plan.metrics)
    if plan.design.confirm:
        evaluations += yield from confirm(plan, plan.design.confirm, jobs, lane, evaluations)
    exploratory = any(each.second_look for each in lanes)
    yield from lane.commit("verdict", None, conclude(plan, evaluations, exploratory))


def _prepare(plan: Plan, lane: Lane) -> Steps[dict[str, Json]]:
    """Let plug-ins settle on a worker what must stay fixed for the run, such as an image's digest."""
    jobs = [prepare_job(role, plugin) for role, plugin in plan.plugins if plugin.traits.prepares]
    tasks = [Task(job, ["prepare"], {}) for job in {job.digest: job for job in jobs}.values()]
    values = (yield from lane.phase("prepare", None, tasks)) if tasks else []
    return {task.job.digest: value["prepared"] for task, value in zip(tasks, values, strict=True)}
