"""What a proposer is told of its parent and of earlier experiments, and a candidate's first stage.

It is part of task keys, so changing what a plan gives here needs a new protocol version.
"""

from collections.abc import Mapping, Sequence
from dataclasses import replace

from trialfleet_core.designs.evolve.decisions import KEPT, KEPT_AT_ONCE, RECENT
from trialfleet_core.designs.evolve.proposals import Proposal
from trialfleet_core.digests import Json, derive_seed, encode, shuffled
from trialfleet_core.protocol.cases import MAX_CASE_ID, STAGE_SCORE, Case, clipped
from trialfleet_core.protocol.evaluations import average
from trialfleet_core.protocol.outcomes import MAX_NOTES, Outcome
from trialfleet_core.protocol.plan import Plan
from trialfleet_core.protocol.tasks import Task
from trialfleet_core.study.spec import Evidence

MAX_HISTORY = 200
MAX_DIFF = 8000
MAX_SHOWN_NOTES = 32_000
MAX_HISTORY_DETAIL = 120_000
"""How many bytes of a history may be diffs, notes and cases. The latest experiments get them."""
MAX_PARENT_CASES, MAX_CHANGED_CASES = 80_000, 12_000
"""How many characters the parent's cases may take, and those of one experiment."""
_CASE_OVERHEAD = 30
_DETAILS = ("diff", "notes", "cases")


def briefing(
    plan: Plan, evidence: Evidence, proposals: Sequence[Proposal], measurements: Sequence[Outcome], seed: int
) -> Json:
    """`measurements` are the parent's.

    The placebo's outcomes are shuffled among its changes, and it gets any experiment's notes and cases as its
    parent's. The neutral arm gets none of these. Every arm is told its parent's true metrics.
    """
    earlier = proposals[-MAX_HISTORY:] if evidence != "none" else []
    feedback = [_feedback(plan, one) for one in earlier]
    recent = [outcome for outcome in measurements if outcome.status == "ok"][-RECENT:]
    of_parent = recent[-1:] if evidence != "none" else []
    if evidence == "shuffled":
        secret = derive_seed(seed, "secret", feedback) if plan.rules.secret_shuffles else seed
        feedback = shuffled(feedback, secret)
        others = [outcome for one in earlier if (outcome := one.candidate.outcome) and outcome.status == "ok"]
        of_parent = shuffled(of_parent + others, derive_seed(secret, "parent"))[:1]
    history = [
        {"hypothesis": one.candidate.hypothesis, **said} for one, said in zip(earlier, feedback, strict=True)
    ]
    told: Json = {"history": history, "best": average(recent, plan.metrics).metrics}
    if not plan.rules.detailed_feedback:
        return told
    for entry, one in zip(history, earlier, strict=True):
        entry |= {"diff": one.excerpt} if one.excerpt else {}
    _drop_old_details(history)
    for outcome in of_parent:
        if plan.design.notes and outcome.notes:
            told["notes"] = clipped(outcome.notes, MAX_SHOWN_NOTES)
        told |= _shown_cases(plan, outcome.cases, worst_first(outcome.cases), MAX_PARENT_CASES)
    return told


def _feedback(plan: Plan, proposal: Proposal) -> Json:
    """A gain that awaits review only because no sandbox confined it is reported as kept."""
    candidate, outcome = proposal.candidate, proposal.candidate.outcome
    said: Json = {"decision": candidate.decision and candidate.decision.value, "why": candidate.why}
    if proposal.advances:
        said = {"decision": "keep", "why": KEPT if plan.design.retests else KEPT_AT_ONCE}
    detailed = plan.rules.detailed_feedback
    if plan.design.notes:
        notes = outcome and (outcome.notes or outcome.cause)
        if detailed and outcome and outcome.is_failure:
            notes = "\n".join(filter(None, (outcome.reason, outcome.notes)))
        said["notes"] = notes and clipped(notes, MAX_SHOWN_NOTES if detailed else MAX_NOTES)
    if detailed and outcome:
        said |= _changed_cases(plan, outcome, proposal.parent_outcome)
    metrics = (candidate.retest and candidate.retest.metrics) or (outcome.metrics if outcome else {})
    return {"status": outcome and outcome.status, "metrics": metrics, **said}


def _changed_cases(plan: Plan, outcome: Outcome, parent: Outcome | None) -> Json:
    """The cases in which an outcome differs from its parent's, beginning with the largest changes."""
    ours, theirs = outcome.cases, parent.cases if parent else {}

    def change(name: str) -> float:
        return abs((ours[name].score or 0) - (theirs[name].score or 0)) if name in theirs else 0

    def differs(name: str) -> bool:
        if name not in theirs or plan.design.notes:
            return ours[name] != theirs.get(name)
        return ours[name].score != theirs[name].score

    order = sorted(filter(differs, worst_first(ours)), key=change, reverse=True)
    shown = _shown_cases(plan, ours, order, MAX_CHANGED_CASES)
    for name, case in shown.get("cases", {}).items():
        case |= {"before": theirs[name].score} if name in theirs else {}
    return shown


def _shown_cases(plan: Plan, cases: Mapping[str, Case], order: Sequence[str], room: int) -> Json:
    """As many of the cases in `order` as there is room for. Long notes give way before cases do."""
    shown, share = {}, room // min(len(order) + 1, 20)
    for name in order:
        case = cases[name]
        notes = clipped(case.notes, share) if plan.design.notes and case.notes else None
        if (room := room - len(name) - len(notes or "") - _CASE_OVERHEAD) < 0:
            break
        shown[name] = Case(case.score, notes).to_json()
    left_out = {"cases_left_out": len(order) - len(shown)} if len(shown) < len(order) else {}
    return {"cases": shown, **left_out} if shown else {}


def _drop_old_details(history: Sequence[Json]) -> None:
    room = MAX_HISTORY_DETAIL
    for entry in reversed(history):
        if not (details := {key: entry[key] for key in _DETAILS if entry.get(key)}):
            continue
        if room <= 0:
            for key in (*details, "cases_left_out"):
                entry.pop(key, None)
            entry["left_out"] = list(details)
        else:
            room -= len(encode(details))


def worst_first(cases: Mapping[str, Case]) -> list[str]:
    """The ids by rising score, after those that have none."""
    return sorted(cases, key=lambda name: (cases[name].score is not None, cases[name].score or 0, name))


def first_stage(plan: Plan, measurements: Sequence[Outcome], seed: int, focus: Sequence[str] = ()) -> Json:
    """The parent's scores by which a worker may stop a candidate's first measurement early, if any.

    Half of the cases are the parent's worst, or those in `focus`, where a gain is likeliest. The others are
    drawn from the rest, where a loss would show.
    """
    parent = next((one for one in reversed(measurements) if one.status == "ok"), None)
    if parent is None or not plan.rules.detailed_feedback:
        return {}
    stage: Json = {}
    stages = [step[STAGE_SCORE] for step in parent.steps if STAGE_SCORE in step]
    if stages and None not in stages:
        stage["stages"] = stages
    # The evaluator would not know an id that was shortened.
    scores = {name: score for name, score in parent.case_scores.items() if len(name) <= MAX_CASE_ID}
    size = plan.design.first_stage
    if size and size < len(scores):
        drawn = shuffled(sorted(scores), seed)
        likeliest = [*(name for name in focus if name in scores), *sorted(drawn, key=scores.__getitem__)]
        chosen = dict.fromkeys([*list(dict.fromkeys(likeliest))[: size // 2], *drawn])
        stage["cases"] = {name: scores[name] for name in list(chosen)[:size]}
    return stage


def with_first_stage(task: Task, stage: Json) -> Task:
    """A candidate's first measurement, with what `first_stage` gave."""
    return replace(task, args={**task.args, "first_stage": stage}) if stage else task
