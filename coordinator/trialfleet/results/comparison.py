"""Several runs side by side."""

from collections.abc import Sequence

from trialfleet.results.history import History
from trialfleet.results.text import count, date, duration, number, values
from trialfleet_core.digests import Json
from trialfleet_core.protocol.evaluations import Evaluation


def compare_runs(histories: Sequence[History]) -> Json:
    """What `compare --json` prints: each run's summary, and its best after the evaluations that all made."""
    searches = [search_of(history) for history in histories]
    common = min(map(len, searches))
    runs = [
        history.summary()
        | {"created": history.row.created_at, "seconds": history.row.seconds}
        | {"best_after_common": _best_value(history, search[:common])}
        for history, search in zip(histories, searches, strict=True)
    ]
    return {"runs": runs, "common_evaluations": common}


def search_of(history: History) -> list[Evaluation]:
    """In the order of picking. The replicates of a run in rounds advance together."""
    search = (one for one in history.evaluations if one.phase == "evaluate")
    return sorted(search, key=lambda one: one.round or 0)


def _best_value(history: History, search: Sequence[Evaluation]) -> Json | None:
    metrics, design = history.plan.metrics, history.design
    outcomes = (design.credited(one) for one in design.contenders(search))
    feasible = [outcome for outcome in outcomes if outcome and outcome.feasible(metrics)]
    best = max(feasible, key=lambda outcome: outcome.standing(metrics), default=None)
    return {metrics[0].name: best.metrics[metrics[0].name]} if best else None


def comparison_rows(compared: Json) -> list[list[str]]:
    """A table with a column for each run, headed by their ids. Empty rows are left out."""
    columns = [_column(run, compared["common_evaluations"]) for run in compared["runs"]]
    labels = sorted(
        dict.fromkeys(label for column in columns for label in column), key=lambda label: label[0]
    )
    rows = [[label[1], *(column.get(label, "") for column in columns)] for label in labels]
    return [row for row in rows if any(row[1:])]


def _column(run: Json, common: int) -> dict[tuple[int, str], str]:
    """Each label comes with the number of its group, which keeps a group's rows together."""
    best, verdict, spent = run["best"] or {}, run["verdict"] or {}, run["spent"]
    column = {
        (0, ""): run["run"],
        (0, "state"): run["state"],
        (0, "date"): date(run["created"]),
        (0, "time"): duration(run["seconds"]) if run["seconds"] else "",
        (0, "evaluations"): f"{run['evaluations']:,}",
    }
    others = {status: n for status, n in run["outcomes"].items() if status != "ok"}
    others |= {"inherited": run.get("evaluations_inherited"), "reused": run["evaluations_reused"]}
    column |= {(1, f"  {label}"): f"{n:,}" for label, n in others.items() if n}
    column |= {(2, f"best {name}"): number(value) for name, value in best.get("metrics", {}).items()}
    column[2, "confirmed"] = "yes" * bool(best.get("confirmed"))
    column |= {(3, f"  {name}"): values({"": v}, 30)[3:] for name, v in best.get("params", {}).items()}
    column |= {
        (4, f"best {name} after {count(common, 'evaluation')}"): number(value)
        for name, value in (run["best_after_common"] or {}).items()
    }
    return column | {
        (5, "verdict"): verdict.get("result", "") + " (exploratory)" * bool(verdict.get("exploratory")),
        (5, "model calls"): f"{spent['model_calls']:,}" * bool(spent["model_calls"]),
        (5, "cost"): f"${spent['usd']}" * bool(float(spent["usd"])),
    }
