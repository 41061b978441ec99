"""Planning where a run's artifacts and checkpoints go."""

import os
from importlib.util import find_spec
from pathlib import Path

from trialfleet.results.text import Block, count
from trialfleet_core.digests import Json
from trialfleet_core.errors import BadInput, suggestion
from trialfleet_core.protocol.plan import Plan, RunConfig
from trialfleet_core.study.spec import StudySpec
from trialfleet_workers.artifacts.store import S3_MISSING, is_folder


def store_config(study: StudySpec, plan: Plan, folder: Path, warnings: list[str]) -> Json:
    """The keys of `RunConfig` that say where files are stored, and how many are kept."""
    settings, kind = study.artifacts, plan.evaluator.kind
    if not any(plugin.traits.stores_files for _, plugin in plan.plugins):
        if not settings.model_fields_set:
            return {}
        if kind in ("command", "function", "openevolve", "python"):
            raise BadInput(
                '[artifacts] needs files to keep; name them, as in [evaluator] artifacts = ["model.pt"]'
            )
        raise BadInput(
            f'[artifacts] is for the files that a program leaves, and an evaluator of kind "{kind}" runs '
            'none; use kind = "command" or "python"'
        )
    if settings.store:
        settings = settings.model_copy(update={"store": _address(settings.store, folder, warnings)})
    return {"artifacts": settings, "study_folder": os.path.abspath(folder)}


def _address(store: str, folder: Path, warnings: list[str]) -> str:
    if is_folder(path := store.removeprefix("file://")):
        path = os.path.abspath(folder / os.path.expanduser(path))
        if os.path.exists(path) and not os.path.isdir(path):
            raise BadInput(f"[artifacts] store is {path}, which is a file and not a folder")
        return path
    from fsspec import available_protocols

    protocol, _, rest = store.rpartition("::")[2].partition("://")
    if protocol not in (known := available_protocols()):
        raise BadInput(
            f'[artifacts] store has the unknown protocol "{protocol:.40}"{suggestion(protocol, known)}'
        )
    if not rest.strip("/"):
        raise BadInput(f'[artifacts] store names no place; write one such as "{protocol}://bucket/prefix"')
    if protocol in ("s3", "s3a") and find_spec("s3fs") is None:
        warnings.append(f"[artifacts] store: {S3_MISSING}")
    return store.rstrip("/")


def describe_files(plan: Plan, config: RunConfig) -> list[Block]:
    settings, keep = plan.evaluator.settings, config.artifacts.keep
    whose = "every evaluation" if keep is None else f"the best {count(keep, 'evaluation')}"
    remarks = {"artifacts": f"kept for {whose}", "checkpoint": "saved after steps"}
    rows = [(key, f"{', '.join(settings[key])}; {text}") for key, text in remarks.items() if key in settings]
    store = config.artifacts.store or "the default, in .trialfleet/artifacts or beside a SQLite ledger"
    return [Block("Files:", [*rows, ("store", store)])] if config.study_folder else []
