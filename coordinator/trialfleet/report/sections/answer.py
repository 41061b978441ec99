"""The answer: the best option, whether it beats the baseline, whether memory helped, and what it cost."""

from collections.abc import Sequence
from dataclasses import dataclass, replace
from decimal import Decimal

from trialfleet.report import sample_size
from trialfleet.report.data import ReportData, ReportSection
from trialfleet.report.text import setting
from trialfleet.results.accounts import cost_sentences
from trialfleet.results.text import count, duration
from trialfleet_core.digests import Json
from trialfleet_core.study.spec import STANDARD_ARMS

_VERDICT_QUESTION = "Did memory of earlier results help the search?"
_VERDICTS = {
    "helps": ("Yes, it helps", "good"),
    "harms": ("No, it harms", "bad"),
    "inconclusive": ("Inconclusive", "unsure"),
    "untested": ("Untested", "none"),
}


@dataclass(frozen=True)
class Answer:
    question: str
    headline: str
    tone: str
    sentences: list[str]
    advice: Sequence[str] = ()


def of_rounds(run: ReportData) -> ReportSection:
    return _section(run, _verdict_of_rounds(run))


def of_one_search(run: ReportData) -> ReportSection:
    """Its verdict is valid at any time, so an unfinished run shows the verdict so far."""
    verdict = run.summary["verdict"]
    answer = _verdict(run, verdict)
    if run.finished or not run.shown.has_controls:
        return _section(run, answer)
    headline = "Not yet known" if verdict["result"] == "untested" else f"So far: {answer.headline.lower()}"
    return _section(run, replace(answer, headline=headline))


def _section(run: ReportData, verdict: Answer) -> ReportSection:
    best = run.summary["best"]
    sentences = (
        run.shown.best_sentences() if run.summary["evaluations"] else ["Nothing has been measured yet."]
    )
    versus = sentences.pop() if best and "versus_baseline" in best else None
    content = {
        "best": best,
        "facts": run.shown.best_facts(best) if best else {},
        "sentences": sentences,
        "measurements": _measurements(run, best),
        "verdict": verdict,
        "replies": [_baseline(run, versus), verdict, _cost(run)],
    }
    return ReportSection("answer", "The answer", content)


def _measurements(run: ReportData, best: Json | None) -> list[tuple[str, Json]]:
    """The confirm phase's figures, side by side."""
    if not best or "cases" not in best:
        return []
    cases = "on sealed cases" if best["cases"] == "sealed" else "measured again"
    chosen = "on search cases" if best["cases"] == "sealed" else "when it was chosen"
    winner, baseline = f"Best {run.shown.subject}", run.shown.baseline.capitalize()
    sides = [(f"{winner}, {chosen}", best["search_metrics"]), (f"{winner}, {cases}", best["metrics"])]
    if "versus_baseline" in best:
        sides.append((f"{baseline}, {cases}", best["versus_baseline"]["metrics"]))
    return sides


def _baseline(run: ReportData, sentence: str | None) -> Answer:
    question = f"Does it beat the {run.shown.baseline}?"
    best = run.summary["best"]
    if sentence is None:
        if run.plan.baseline is None:
            return Answer(
                question, "No baseline", "none", ["The study names no present setting to compare with."]
            )
        if run.finished:
            return Answer(question, "Not compared", "none", ["No winner was measured beside the baseline."])
        return Answer(
            question, "Not yet known", "none", ["It is measured beside the winner when the search ends."]
        )
    versus = best["versus_baseline"]
    if versus["option"] == best["option"]:
        return Answer(question, "No change", "none", [sentence])
    sentences = [sentence]
    if run.shown.described(versus["option"], versus["params"]) == versus["params"]:
        sentences.append(f"Baseline: {setting(versus['params'])}.")
    if versus["interval"] is None:
        return Answer(question, "Not compared", "none", sentences)
    if versus["better"]:
        return Answer(question, "Yes", "good", sentences)
    if versus["interval"][1] < 0:
        return Answer(question, "No, it is worse", "bad", sentences)
    return Answer(question, "Not shown", "unsure", sentences)


def _verdict(run: ReportData, verdict: Json) -> Answer:
    headline, tone = _VERDICTS[verdict["result"]]
    if verdict["exploratory"] and verdict["result"] != "untested":
        headline, tone = f"{headline} (exploratory)", "unsure"
    return Answer(_VERDICT_QUESTION, headline, tone, run.shown.verdict_sentences(verdict))


def _verdict_of_rounds(run: ReportData) -> Answer:
    verdict = run.summary["verdict"]
    if verdict is None and set(STANDARD_ARMS) <= set(run.colours):
        reason = "The verdict waits for the run to end, since looking early finds effects that are not there."
        return Answer(_VERDICT_QUESTION, "Not yet known", "none", [reason])
    verdict = verdict or run.history.findings["verdict"]
    if verdict["result"] != "inconclusive":
        return _verdict(run, verdict)
    leads = {
        row["against"]: [ranks[row["arm"]] - ranks[row["against"]] for ranks in run.scores.values()]
        for row in verdict["comparisons"]
    }
    return replace(_verdict(run, verdict), advice=sample_size.advice(leads))


def _cost(run: ReportData) -> Answer:
    summary, seconds = run.summary, run.history.row.seconds
    inherited, again = summary["evaluations_inherited"], len(run.history.repeats)
    headline = count(summary["evaluations"] - inherited + again, "evaluation")
    if usd := Decimal(summary["spent"]["usd"]):
        headline = f"${usd:,.2f} and {headline}" if usd >= Decimal("0.01") else f"${usd:f} and {headline}"
    sentences = [f"It {'took' if run.finished else 'has run for'} {duration(seconds)}."] if seconds else []
    if inherited:
        sentences.append(f"It inherited {inherited:,} more from earlier runs.")
    if again:
        sentences.insert(0, f"Of those, {again:,} measured gains and incumbents again.")
    if summary["evaluations"] and not summary["spent"]["model_calls"]:
        sentences.append("No model calls were recorded.")
    question = "What did it cost?" if run.finished else "What has it cost so far?"
    return Answer(question, headline, "plain", sentences + cost_sentences(summary))
