"""Binding a study's plug-ins: checking their settings, pinning their files and hiding outcomes from them."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass, field
from pathlib import Path

from trialfleet.planning.limits import with_limits_apart
from trialfleet.planning.versions import Versions
from trialfleet_core.digests import Json, digest
from trialfleet_core.errors import BadInput
from trialfleet_core.protocol.plan import ArmPlan, Binding, Traits
from trialfleet_core.protocol.usage import Usage
from trialfleet_core.space.options import Catalogue, Column
from trialfleet_core.study.spec import STANDARD_ARMS, Arm, StudySpec
from trialfleet_core.versions import rules_of
from trialfleet_workers.plugins.interfaces import Plugin
from trialfleet_workers.plugins.pinning import Pinning
from trialfleet_workers.plugins.registry import find
from trialfleet_workers.programs.confinement import Confinement

CONTROLS = ("queue", "concurrency")
"""Keys of `[evaluator]` that configure the scheduler. They are not passed to the plug-in."""

_DEFAULT_KINDS = {"forecaster": "gp", "allocator": "improvement"}


@dataclass
class Binder:
    """Binds a study's plug-ins. Bind the evaluator first: it decides which files the others may not pin."""

    study: StudySpec
    folder: Path
    columns: Sequence[Column]
    listed: Catalogue | None
    warnings: list[str]
    file: Path | None = None
    versions: Versions = field(default_factory=Versions)
    unseen: set[Path] = field(default_factory=set)
    """Files and folders that only the evaluator's sandbox may mount."""
    blobs: dict[str, bytes] = field(default_factory=dict)
    _costs: dict[bytes, Usage] = field(default_factory=dict)
    _evaluator_only: dict[str, str] = field(default_factory=dict)
    _has_sealed_files: bool = False

    def keep(self, payload: bytes) -> str:
        self.blobs[name := digest(payload)] = payload
        return name

    def cost(self, binding: Binding) -> Usage:
        """The most that its models can cost for one evaluation, one proposal, or one arm's round."""
        return self._costs[binding.encode()]

    def pinning(self, place: str) -> Pinning:
        return Pinning(
            self.study,
            self.folder,
            place,
            self.columns,
            self.listed,
            study_file=self.file,
            rules=rules_of(self.versions.protocol),
        )

    def evaluator(self, pinning: Pinning | None = None) -> Binding:
        table = {key: value for key, value in self.study.evaluator.items() if key not in CONTROLS}
        binding = self.bind("evaluator", table, pinning := pinning or self.pinning("evaluator"))
        if self.study.scorer is not None and "scorer" not in binding.traits.data:
            raise BadInput(
                f'[scorer] scores the files that a program leaves, and an evaluator of kind "{binding.kind}" '
                'runs none; use kind = "command" or "python"'
            )
        self._evaluator_only = _evaluator_only_files(pinning)
        self._has_sealed_files = bool(pinning.sealed)
        self.unseen |= {path.resolve() for path in pinning.answers}
        return binding

    def arms(self) -> tuple[ArmPlan, ...]:
        shared = self.bind("forecaster", self.study.forecaster)
        arms = []
        for name in self.study.arm_names:
            arm = self.study.arms.get(name) or Arm(evidence=STANDARD_ARMS[name])
            own = self.pinning(f"arms.{name}.forecaster")
            forecaster = shared if arm.forecaster is None else self.bind("forecaster", arm.forecaster, own)
            arms.append(ArmPlan(name=name, evidence=arm.evidence, forecaster=forecaster))
        return tuple(arms)

    def bind(
        self,
        role: str,
        table: Json,
        pinning: Pinning | None = None,
        amend: Callable[[Traits], Traits] = lambda traits: traits,
    ) -> Binding:
        pinning = pinning or self.pinning(role)
        kind = table.get("kind", _DEFAULT_KINDS.get(role))
        if not isinstance(kind, str):
            raise BadInput(f'[{pinning.place}] needs the key "kind", such as kind = "command"')
        plugin: Plugin = find(role, kind, self.versions.plugins.get((role, kind))).parse(
            {k: v for k, v in table.items() if k != "kind"}, pinning.place
        )
        traits = amend(plugin.bind(pinning))
        if isinstance(plugin, Confinement):
            self._check_mounts(plugin, pinning.place)
            if role == "forecaster" and self._has_sealed_files and not plugin.sandbox.confines:
                pinning.warnings.append(
                    f'[{pinning.place}] is not confined (isolation = "{plugin.isolation}"), so it can read '
                    "the sealed files from the disk, and the final measurements may not be independent of "
                    'the search; set isolation = "bubblewrap" or "podman" for it'
                )
        if leaked := sorted(
            self._evaluator_only[name] for name in pinning.blobs if name in self._evaluator_only
        ):
            raise BadInput(f"[{pinning.place}] pins {leaked[0]}, which holds outcomes or sealed cases")
        self.blobs |= pinning.blobs | pinning.sealed_blobs
        self.warnings += pinning.warnings
        binding = Binding(
            kind=kind,
            version=plugin.version,
            settings=plugin.model_dump(mode="json", exclude_defaults=True),
            traits=traits,
            needs=tuple(sorted(pinning.blobs)),
            sealed=pinning.sealed,
        )
        if self.study.evolve and pinning.rules.limits_outside_keys and role in ("proposer", "evaluator"):
            binding = with_limits_apart(binding, plugin, role)
        self._costs[binding.encode()] = plugin.estimate(traits, pinning)
        return binding

    def _check_mounts(self, program: Confinement, place: str) -> None:
        for shown in (*program.mounts, *program.sandbox.shows):
            folder = (self.folder / shown).resolve()
            if seen := [
                p for p in sorted(self.unseen) if p.is_relative_to(folder) or folder.is_relative_to(p)
            ]:
                raise BadInput(
                    f"[{place}] would see {seen[0]} under {shown}, and that holds outcomes, or hidden or "
                    "sealed files; mount less, or move it"
                )


def _evaluator_only_files(pinning: Pinning) -> dict[str, str]:
    """The names, by digest, of files that only the evaluator may pin. Empty files are exempt."""
    study = pinning.study
    tables = [study.memory and study.memory.file, study.options.file]
    paths = pinning.answers | {pinning.folder / name for name in tables if name}
    names = {digest(path.read_bytes()): path.name for path in paths if path.is_file()}
    names |= {file["digest"]: name for name, file in pinning.sealed.items()}
    return {found: name for found, name in names.items() if found != digest(b"")}
