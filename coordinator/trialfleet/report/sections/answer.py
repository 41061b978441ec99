"""The answer: the best option, whether it beats the baseline, whether memory helped, and what it cost."""

from collections.abc import Sequence
from dataclasses import dataclass
from decimal import Decimal

from trialfleet.report import settling
from trialfleet.report.reading import Reading, Section
from trialfleet.report.text import duration, setting
from trialfleet.results import wording
from trialfleet.results.accounts import cost_sentences
from trialfleet.results.branch import branch_name
from trialfleet.results.text import count
from trialfleet_core.digests import Json
from trialfleet_core.study.spec import STANDARD_ARMS

_VERDICTS = {
    "helps": ("Yes, it helps", "good"),
    "harms": ("No, it harms", "bad"),
    "inconclusive": ("Inconclusive", "unsure"),
    "untested": ("Untested", "none"),
}


@dataclass(frozen=True)
class Reply:
    question: str
    headline: str
    tone: str
    sentences: list[str]
    advice: Sequence[str] = ()


def section(run: Reading) -> Section:
    best = run.summary["best"]
    sentences = (
        wording.best_sentences(best, run.plan)
        if run.summary["evaluations"]
        else ["Nothing has been measured yet."]
    )
    versus = sentences.pop() if best and "versus_baseline" in best else None
    content = {
        "best": best,
        "branch": branch_name(run.history.row.id),
        "sentences": sentences,
        "measurements": _measurements(run, best),
        "replies": [_baseline(run, versus), _memory(run), _cost(run)],
    }
    return Section("answer", "The answer", content)


def _measurements(run: Reading, best: Json | None) -> list[tuple[str, Json]]:
    """The confirm phase's figures, side by side."""
    if not best or "cases" not in best:
        return []
    cases = "on sealed cases" if best["cases"] == "sealed" else "measured afresh"
    chosen = "on search cases" if best["cases"] == "sealed" else "when it was chosen"
    winner, baseline = ("Best tree", "Starting tree") if run.plan.evolve else ("Winner", "Baseline")
    sides = [(f"{winner}, {chosen}", best["search_metrics"]), (f"{winner}, {cases}", best["metrics"])]
    if "versus_baseline" in best:
        sides.append((f"{baseline}, {cases}", best["versus_baseline"]["metrics"]))
    return sides


def _baseline(run: Reading, sentence: str | None) -> Reply:
    question = f"Does it beat the {'starting tree' if run.plan.evolve else 'baseline'}?"
    best = run.summary["best"]
    if sentence is None:
        if run.plan.baseline is None:
            return Reply(
                question, "No baseline", "none", ["The study names no present setting to compare with."]
            )
        if run.finished:
            return Reply(question, "Not compared", "none", ["No winner was measured beside the baseline."])
        return Reply(
            question, "Not yet known", "none", ["It is measured beside the winner when the search ends."]
        )
    versus = best["versus_baseline"]
    if versus["option"] == best["option"]:
        return Reply(question, "No change", "none", [sentence])
    sentences = [sentence] if run.plan.evolve else [sentence, f"Baseline: {setting(versus['params'])}."]
    if versus["interval"] is None:
        return Reply(question, "Not compared", "none", sentences)
    if versus["better"]:
        return Reply(question, "Yes", "good", sentences)
    if versus["interval"][1] < 0:
        return Reply(question, "No, it is worse", "bad", sentences)
    return Reply(question, "Not shown", "unsure", sentences)


def _memory(run: Reading) -> Reply:
    question, verdict = "Did memory of earlier results help the search?", run.summary["verdict"]
    if verdict is None and set(STANDARD_ARMS) <= set(run.colours):
        return Reply(
            question,
            "Not yet known",
            "none",
            ["The verdict waits for the run to end, since looking early finds effects that are not there."],
        )
    verdict = verdict or run.history.findings["verdict"]
    headline, tone = _VERDICTS[verdict["result"]]
    sentences = wording.verdict_sentences(verdict, run.plan, run.finished)
    advice = []
    if verdict["result"] == "inconclusive":
        leads = {
            row["against"]: [ranks[row["arm"]] - ranks[row["against"]] for ranks in run.scores.values()]
            for row in verdict["comparisons"]
        }
        advice = settling.advice(leads)
    if verdict["exploratory"] and verdict["result"] != "untested":
        headline, tone = f"{headline} (exploratory)", "unsure"
    return Reply(question, headline, tone, sentences, advice)


def _cost(run: Reading) -> Reply:
    summary, seconds = run.summary, run.history.row.seconds
    headline = count(summary["evaluations"], "evaluation")
    if usd := Decimal(summary["spent"]["usd"]):
        headline = f"${usd:,.2f} and {headline}" if usd >= Decimal("0.01") else f"${usd:f} and {headline}"
    sentences = [f"It {'took' if run.finished else 'has run for'} {duration(seconds)}."] if seconds else []
    if again := _measured_again(run):
        sentences.insert(0, f"Measuring gains and incumbents again took {again:,} more.")
    if summary["evaluations"] and not summary["spent"]["model_calls"]:
        sentences.append("No model calls were recorded.")
    question = "What did it cost?" if run.finished else "What has it cost so far?"
    return Reply(question, headline, "plain", sentences + cost_sentences(summary))


def _measured_again(run: Reading) -> int:
    """Evaluations of an evolved repository that are no pick, and so are not in the summary's count."""
    tasks = run.history.tasks("evaluate", "retest") if run.plan.evolve else ()
    return sum(task.slot[0] == "retest" for _, task in tasks)
