"""Printing what a run found: the best option, the arms, and the verdict."""

import json
import textwrap
from collections import Counter

from trialfleet.cli.terminal import one_line, show, show_table
from trialfleet.ledger.records import RunRow
from trialfleet.results import wording
from trialfleet.results.accounts import cost_sentences
from trialfleet.results.branch import branch_name, kept
from trialfleet.results.history import History, Source
from trialfleet.results.text import count, number, values
from trialfleet_core.designs.evolve.decisions import Decision
from trialfleet_core.designs.evolve.lineage import retested
from trialfleet_core.digests import Json
from trialfleet_core.protocol.plan import Plan

_PARETO_SHOWN = 10


def show_run(source: Source, row: RunRow, as_json: bool) -> None:
    history = History(source, row)
    summary = history.summary()
    if as_json:
        print(json.dumps(summary))
        return
    plan, finished = history.plan, row.state == "finished"
    of = "" if finished else f" of {row.planned:,}"
    show(f"{row.id} is {row.state}: {summary['evaluations']:,}{of} evaluations.")
    if cause := row.reason or row.held_up:
        show(f"{'Reason' if row.reason else 'Waiting'}: {cause}")
    if summary["evaluations"]:
        _best(summary, plan, finished)
        if plan.evolve:
            _lineage(history)
    if (verdict := summary["verdict"]) and len(plan.arms) > 1:
        _arms(verdict, summary["spent_by_arm"], plan)
        show(f"\nVerdict: {verdict['result']}")
        for sentence in wording.verdict_sentences(verdict, plan, finished):
            _paragraph(sentence)
    if sentences := cost_sentences(summary):
        show("\n" + "\n".join(sentences))
    if finished:
        show(f"\nResult digest: {summary['result_digest']}\nChain head:    {row.head}")


def _paragraph(text: str) -> None:
    show(textwrap.indent(textwrap.fill(text, 98, break_long_words=False, break_on_hyphens=False), "  "))


def _best(summary: Json, plan: Plan, finished: bool) -> None:
    best = summary["best"]
    measured = (wording.metrics(best["metrics"], plan) or "it failed afresh") if best else "none"
    show(f"\nBest {'tree' if plan.evolve else 'option'}{'' if finished else ' so far'}: {measured}")
    if best and not plan.evolve:
        show(f"  {one_line(values(best['params']))}")
    for sentence in wording.best_sentences(best, plan):
        _paragraph(sentence)
    if (pareto := summary.get("pareto")) and not plan.evolve:
        cut = f", the first {_PARETO_SHOWN} shown; `export` marks them all" * (len(pareto) > _PARETO_SHOWN)
        show(f"\nPareto set: {count(len(pareto), 'option')}{cut}")
        rows = [(wording.metrics(one["metrics"], plan), values(one["params"], 24)) for one in pareto]
        show_table(rows[:_PARETO_SHOWN], "  ")


def _lineage(history: History) -> None:
    decided = Counter(line.extra["decision"] for line in history.picks if line.extra.get("decision"))
    tally = ", ".join(f"{decided[decision]} {decision}" for decision in Decision if decided[decision])
    show(f"\nCandidates: {tally or 'none decided yet'}")
    if keeps := kept(history):
        show(f"Kept on the branch {branch_name(history.row.id)}:")
        measured = [wording.metrics(retested(line).metrics, history.plan) for line in keeps]
        rows = zip(keeps, measured, strict=True)
        show_table([(f"round {k.round}", text, f"{k.extra['hypothesis']:.70}") for k, text in rows], "  ")


def _arms(verdict: Json, spent: Json, plan: Plan) -> None:
    if not verdict["arms"]:
        return
    show(f"\nArms over {count(verdict['replicates'], 'replicate')} (picks rank from 0, worst, to 1):")
    rows = [["arm", "mean rank", "90% interval", f"mean best {plan.metrics[0].name}"]]
    rows[0] += ["model calls", "tokens", "usd", "invalid replies"] if spent else []
    for arm in verdict["arms"]:
        best = "" if arm["best"] is None else number(arm["best"])
        rows.append([arm["arm"], f"{arm['score']:.2f}", _interval(arm["interval"], ""), best])
        cost = spent.get(arm["arm"], {})
        rows[-1] += [
            str(cost.get(k, 0)) for k in ("model_calls", "tokens", "usd", "invalid_replies") if spent
        ]
    show_table(rows, "  ")
    for title, key in (
        ("", "comparisons"),
        ("\n  Every pair, two-sided, with p corrected by Holm's method:", "pairs"),
    ):
        if verdict.get(key):
            show(title)
            show_table(map(_comparison, verdict[key]), "  ")


def _comparison(row: Json) -> list[str]:
    p = "p < 0.0001" if row["p"] < 0.0001 else f"p = {row['p']:.2g}"
    return [
        f"{row['arm']} against {row['against']}",
        f"{row['effect']:+.2f}",
        _interval(row["interval"], "+"),
        p,
    ]


def _interval(interval: list[float] | None, sign: str) -> str:
    return f"{interval[0]:{sign}.2f} to {interval[1]:{sign}.2f}" if interval else ""
