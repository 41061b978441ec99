"""The `--gpus` flag."""

from typing import Annotated

import typer

from trialfleet.cli.terminal import say
from trialfleet_core.errors import BadInput

Gpus = Annotated[
    str | None,
    typer.Option("--gpus", metavar="0,1,...", help="One evaluation at a time on each of these GPUs."),
]


def gpus_and_slots(gpus: str | None, slots: int | None) -> tuple[list[str], int | None]:
    """The GPUs that the flag lists, and the number of slots, which they give unless fewer are asked for."""
    devices = [part.strip() for part in (gpus or "").split(",") if part.strip()]
    if gpus is not None and gpus.strip().lower() == "all":
        raise BadInput("--gpus must list the GPUs, as in --gpus 0,1")
    if devices and slots and slots > len(devices):
        say(
            f"warning: using {len(devices)} slots, not {slots}, one for each GPU; to share one, list it twice"
        )
        return devices, len(devices)
    return devices, slots or len(devices) or None
