"""The study's keys for artifacts and checkpoints."""

import re
from pathlib import PurePosixPath
from typing import Annotated

from pydantic import AfterValidator, BeforeValidator, Field, field_validator

from trialfleet_core.study.sections import Section


class ArtifactSettings(Section):
    """The table `[artifacts]`. It is not part of a run's id."""

    keep: int | None = Field(None, ge=1)
    store: str | None = Field(None, min_length=1)

    @field_validator("store")
    @classmethod
    def _without_credentials(cls, store: str | None) -> str | None:
        if store and "://" in store and re.search(r"://[^/]*:.*@|\?", store, re.DOTALL):
            raise ValueError(
                "has a password or options in it, and it is recorded in the ledger; set them in the "
                "environment instead, as in AWS_ACCESS_KEY_ID, AWS_SECRET_ACCESS_KEY and AWS_ENDPOINT_URL"
            )
        if store and "\0" in store:
            raise ValueError("holds a NUL character")
        return store


def _inside_the_output_folder(patterns: tuple[str, ...]) -> tuple[str, ...]:
    for pattern in patterns:
        path = PurePosixPath(pattern)
        if not pattern or path.is_absolute() or ".." in path.parts or "\0" in pattern:
            raise ValueError(
                f'has "{pattern:.200}", but must be relative to the output folder, and stay inside it'
            )
    return tuple(pattern.removeprefix("{out}/") for pattern in patterns)


OutputPatterns = Annotated[
    tuple[str, ...],
    BeforeValidator(lambda value: [value] if isinstance(value, str) else value),
    AfterValidator(_inside_the_output_folder),
]
"""Patterns that name files in an evaluation's output folder."""
