"""A study's name means the run that was last submitted, run or resumed."""

TINY = {"rounds": 1, "arms": ["memory"]}


def test_a_name_means_the_run_last_run_even_if_it_had_finished_before(desk, ledger_url):
    desk.set(ledger=ledger_url)
    first = desk.run(design=TINY)["run"]
    second = desk.run(design={**TINY, "batch": 1})["run"]
    assert desk.row("small").id == second
    assert desk.run(design=TINY)["run"] == desk.row("small").id == first
    assert f"has changed since {first}:" in desk.call("submit", desk.study(design={**TINY, "batch": 3})).err


def test_resuming_a_run_makes_it_the_one_named_and_cancelling_does_not(desk, ledger_url):
    desk.set(ledger=ledger_url)
    first, second = (desk.call("submit", desk.study(design={"batch": n})).out.strip() for n in (1, 2))
    desk.call("cancel", first)
    assert desk.row("small").id == second
    desk.call("resume", first)
    assert desk.row("small").id == first
