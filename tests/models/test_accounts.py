"""What a summary says was spent, reserved, unaccounted for and reused."""

from decimal import Decimal

from hypothesis import given
from hypothesis import strategies as st

from support.desk import SCORE
from trialfleet.ledger.records import Attempt, AttemptState
from trialfleet.results.accounts import accounts, cost_sentences
from trialfleet_core.protocol.usage import Usage

WORST = Usage(Decimal(3), 1000, 1000, 100, 1)
USED = Usage(Decimal("0.006"), 30, 10, 2, 1)
UNREPORTED = Usage(Decimal("0.5"), 100, 100, 1).as_estimate()
ENDINGS = {
    "open": (AttemptState.OPEN, None),
    "lost": (AttemptState.LOST, None),
    "withdrawn": (AttemptState.WITHDRAWN, Usage()),
    "reported": (AttemptState.REPORTED, USED),
    "partly reported": (AttemptState.REPORTED, USED + UNREPORTED),
}


def attempt(ending, phase="evaluate", arm="memory"):
    """As it is read back from the ledger."""
    return Attempt.from_row(Attempt(1, phase, arm, "q", ["k"], 1, 0, 0, WORST, *ENDINGS[ending]).to_row())


def test_reservations_and_unknown_usage_are_never_shown_as_spent():
    attempts = [attempt("open"), attempt("lost", "forecast", "placebo"), attempt("partly reported")]
    assert cost_sentences(accounts(attempts, []) | {"reused": {}}) == [
        "Spent 3 model calls, 40 tokens, $0.006.",
        "Reserved for attempts in progress: at most 100 model calls, 2,000 tokens, $3. "
        "The budget counts this too.",
        "Unaccounted for, because a worker was lost or a call's usage never came back: at most "
        "100 model calls, 2,200 tokens, $3.5. The budget counts this too.",
        "Unaccounted by phase: evaluate 200 tokens, $0.5; forecast 100 model calls, 2,000 tokens, $3.",
        "Unaccounted by arm: memory 200 tokens, $0.5; placebo 100 model calls, 2,000 tokens, $3.",
    ]


@given(st.lists(st.builds(attempt, *map(st.sampled_from, (list(ENDINGS), "pq", "ab")))))
def test_the_three_amounts_add_up_to_what_the_budget_counts(attempts):
    summary, counted = accounts(attempts, []), sum((one.cost for one in attempts), Usage())
    kinds = ("spent", "reserved", "unaccounted")
    for amounts in (
        [summary[kind] for kind in kinds],
        [amount for kind in kinds for amount in summary[f"{kind}_by_phase"].values()],
        [amount for kind in kinds for amount in summary[f"{kind}_by_arm"].values()],
    ):
        for name in ("usd", "tokens", "model_calls", "evaluations"):
            assert sum(Decimal(amount[name]) for amount in amounts) == getattr(counted, name)


def test_only_evaluations_are_counted_as_reused_or_paid_for(desk):
    design = {"rounds": 1, "arms": ["memory"]}
    first = desk.run(design=design)
    longer = desk.run(design=design | {"rounds": 2})
    assert (longer["evaluations_reused"], longer["evaluations_paid"]) == (6, 2)
    assert longer["reused"][first["run"]] > 6
    assert (
        f"Reused 6 evaluations from {first['run']}, and paid for 2." in desk.call("status", longer["run"]).out
    )


def test_a_run_that_reused_only_forecasts_does_not_say_that_it_reused_evaluations(desk):
    design = {"rounds": 1}
    first = desk.run(design=design, evaluator=desk.program())
    edited = desk.run(design=design, evaluator=desk.program(SCORE + "  # edited"))
    paid = first["spent"]["evaluations"]
    assert edited["reused"] and (edited["evaluations_reused"], edited["evaluations_paid"]) == (0, paid)
    printed = desk.call("status", edited["run"]).out
    assert f"Paid for {paid} evaluations." in printed and "Reused" not in printed
