"""`steer` and `answer`."""

import json
import time
from typing import Annotated

import typer

from trialfleet.cli.arguments import AsJson, LedgerUrl, RunName, opened
from trialfleet.cli.terminal import show
from trialfleet_core.errors import BadInput


def steer(
    run: RunName,
    text: Annotated[str, typer.Argument(metavar="TEXT", help="What to tell the proposers.")],
    now: Annotated[bool, typer.Option("--now", help="Interrupt the turns that are in progress.")] = False,
    as_json: AsJson = False,
    ledger: LedgerUrl = None,
) -> None:
    """Send a message to a run's running agents, and to every later proposal of every arm."""
    from trialfleet.scheduler import steering

    with opened(run, ledger) as history:
        assert history.ledger
        row = history.row
        queued = steering.steer(history.ledger, row, text, now)
    if as_json:
        return print(json.dumps(queued))
    when = "at once" if now else "at their next turn"
    reach = f"Running agents get it {when}, and so does every later proposal."
    if row.state == "paused":
        reach = f"{row.id} is paused; its proposals will get the message once it is resumed."
    return show(f"Message {queued['number']} is queued. {reach}")


def answer(
    run: RunName,
    question: Annotated[
        str | None, typer.Argument(metavar="[ID]", help="Without it: show the open questions.")
    ] = None,
    text: Annotated[
        str | None, typer.Argument(metavar="[TEXT]", help="For a permission: allow or refuse.")
    ] = None,
    as_json: AsJson = False,
    ledger: LedgerUrl = None,
) -> None:
    """Answer an agent's question, or its request for permission."""
    from trialfleet.results.conversations import open_questions
    from trialfleet.scheduler import steering
    from trialfleet_core.protocol.conversations import describe

    with opened(run, ledger) as history:
        assert history.ledger
        row = history.row
        if question is not None:
            if text is None:
                raise BadInput(
                    f"give the question's id and then the answer: trialfleet answer {row.id} ID TEXT"
                )
            given = steering.answer(history.ledger, row, question, text)
            return print(json.dumps(given)) if as_json else show(f"The answer to {question} is recorded.")
        questions = open_questions(history)
    if as_json:
        return print(json.dumps({"run": row.id, "questions": questions}))
    for one in questions:
        show(f"== candidate {one['candidate']}, {max(one['until'] - time.time(), 0):,.0f} s left")
        show(f"   {describe({'event': 'question', **one})}")
    return show(f"To reply: trialfleet answer {row.id} ID TEXT" if questions else "No agent is waiting.")
