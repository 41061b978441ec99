"""What the tools say about an evolved repository: its branch, its open reviews, and patches."""

from collections.abc import Iterator

from trialfleet.results.branch import branch_name, kept
from trialfleet.results.history import History
from trialfleet.results.text import first_line
from trialfleet.scheduler import reviews
from trialfleet_core.designs.evolve.candidates import Candidate, candidates_in
from trialfleet_core.digests import Json
from trialfleet_core.errors import BadInput, suggestion


def overview(history: History) -> Json:
    """Patches are left to the `diff` tool, which gives them in pages."""
    assert history.plan.evolve
    branch = {
        "name": branch_name(history.row.id),
        "repo": history.row.config.get("repo"),
        "starting_commit": history.plan.evolve.commit,
        "kept": [one.name for one in kept(history)],
    }
    waiting = [{k: v for k, v in one.items() if k != "patch"} for one in reviews.described(history)]
    return {"branch": branch, "reviews": waiting}


def patches(history: History, name: str | None) -> Iterator[str]:
    """Each patch follows a line that describes it, which `git apply` passes over."""
    if not history.plan.evolve:
        raise BadInput(f"{history.row.id} does not evolve a repository, so it has no patches")
    for one in kept(history) if name is None else [_named(history, name)]:
        decided = f"{one.decision.value}: {first_line(one.why or '')}" if one.decision else "undecided"
        yield f"# {one.name} ({decided}) {first_line(one.hypothesis)}\n"
        if one.patch:
            yield history.payload(one.patch).decode(errors="replace")


def _named(history: History, name: str) -> Candidate:
    candidates = candidates_in(history.picks)
    if found := next((one for one in candidates if name in (one.name, one.option.id)), None):
        return found
    hint = suggestion(name, [one.name for one in candidates])
    raise BadInput(f'{history.row.id} has no candidate "{name:.60}"{hint}')
