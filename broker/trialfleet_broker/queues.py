"""The Celery application, its three tasks and their queues."""

from collections.abc import Callable, Iterable
from typing import TYPE_CHECKING, Any

from trialfleet_core.protocol.messages import AttemptMessage
from trialfleet_core.protocol.tasks import POOLS

if TYPE_CHECKING:
    from celery import Celery

_MAX_RESULT_SHOWN = 16_000


def queue_name(pool: str, name: str | None = None) -> str:
    """The queue of a pool. Evaluations that need certain machines have a named queue."""
    return f"{pool}.{name}" if name and pool == "evaluate" else pool


def create_app(url: str, **settings: Any) -> "Celery":
    """An application that leaves the host program's own Celery alone, and ignores `CELERY_*` variables."""
    from celery import Celery  # slow to import, and `status` sends no message

    app = Celery("trialfleet", set_as_current=False, backend="disabled", fixups=[])
    app.conf.update(
        broker_url=url,
        broker_read_url=url,
        broker_write_url=url,
        accept_content=["json"],
        task_ignore_result=True,
        task_publish_retry=False,
        task_default_queue=POOLS[-1],
        worker_disable_rate_limits=True,
        **settings,
    )
    return app


def define_tasks(app: "Celery", handle: Callable[[AttemptMessage], str]) -> None:
    """Make `handle` the body of each pool's task. What it returns is shown in Flower."""

    def task(text: str) -> str:
        return handle(AttemptMessage.decode(text))

    for pool in POOLS:
        name = f"trialfleet.{pool}"
        app.task(name=name, shared=False, lazy=False, typing=False, resultrepr_maxsize=_MAX_RESULT_SHOWN)(
            task
        )


def enqueue(app: "Celery", messages: Iterable[tuple[str, AttemptMessage]], prefix: str = "") -> None:
    """Flower is shown each message's run, phase and arm, and never its tasks' arguments."""
    with app.producer_or_acquire() as producer:
        for queue, message in messages:
            shown = {
                "run": message.run,
                "phase": message.phase,
                "arm": message.arm,
                "tasks": len(message.tasks),
            }
            name = f"trialfleet.{queue.partition('.')[0]}"
            envelope = app.amqp.create_task_message(
                message.id,
                name,
                (message.encode(),),
                argsrepr="()",
                kwargsrepr=repr(shown),
                ignore_result=True,
            )
            app.amqp.send_task_message(producer, name, envelope, queue=prefix + queue, declare=[])
