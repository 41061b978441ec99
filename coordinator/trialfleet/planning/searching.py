"""The planning that all designs which search a space share."""

from dataclasses import replace
from typing import ClassVar

from trialfleet.planning.binding import Binder
from trialfleet.planning.interface import DesignPlanner
from trialfleet.planning.memory import read_memory
from trialfleet_core.digests import Json, encode
from trialfleet_core.errors import BadInput
from trialfleet_core.space.batches import batch_sizes, shared_names
from trialfleet_core.space.options import fold
from trialfleet_core.space.space import Space
from trialfleet_core.study.spec import Confirm, EarlierResults, StudySpec, guiding
from trialfleet_core.tables.options import add_descriptors, read_options


class SpacePlanner(DesignPlanner):
    space: Space
    takes_partial_results: ClassVar[bool] = False
    """Whether a result in `[memory]` that lacks one of the objectives or limits is still a success."""

    def implied(self, study: StudySpec) -> Json:
        """A baseline is compared with the winner during confirmation, so it implies `confirm`."""
        has_baseline = study.options.baseline is not None
        return {"confirm": Confirm()} if has_baseline and study.design.confirm is None else {}

    def bind(self) -> Json:
        study, space = self.study, self._read_space()
        self.binder = binder = Binder(
            study, self.folder, space.columns, space.listed, self.warnings, self.file, self.versions
        )
        evaluator = binder.evaluator(pinning := binder.pinning("evaluator"))
        # A table evaluator leaves out the options for which it has no result.
        binder.listed = pinning.listed
        self.space = space = replace(space, listed=pinning.listed)
        digest, baseline = binder.keep(space.encode()), study.options.baseline
        return {
            "evaluator": evaluator,
            "space": digest,
            "same_in_batch": self._same_in_batch(),
            "catalogue": None if space.listed is None else digest,
            "baseline": None if baseline is None else space.option(baseline, "[options] baseline").params,
            "earlier_results": study.memory and binder.keep(self._earlier_results(study.memory)),
        }

    def _same_in_batch(self) -> tuple[str, ...]:
        names, listed = shared_names(self.study.options.same_in_batch, self.space.columns), self.space.listed
        if names and listed is not None:
            most, sample = (
                batch_sizes(listed, self.space.rows_left(()), names).max(),
                self.study.design.sample,
            )
            if most < sample:
                self.warnings.append(
                    f"[design] sample is {sample}, but it is one batch, and at most {most:,} options have "
                    f"the same {' and '.join(names)}; it will be no larger than that"
                )
        return names

    def _read_space(self) -> Space:
        options, metrics = self.study.options, list(self.study.metrics.values())
        if options.grid is None:
            space = Space.from_catalogue(read_options(options, metrics, self.folder, self.warnings), options)
        else:
            space = Space.from_grid(options)
            if both := {fold(column.name) for column in space.columns} & set(map(fold, self.study.metrics)):
                raise BadInput(f'"{min(both)}" is both a parameter in [options] grid and a metric')
        if options.descriptors:
            columns = add_descriptors(space.columns, options, self.folder, self.warnings, metrics)
            space = space.with_columns(columns)
        return space

    def _earlier_results(self, source: EarlierResults) -> bytes:
        study, metrics = self.study, list(self.study.metrics.values())
        partial = self.takes_partial_results or len(guiding(metrics)) < len(metrics)
        found = read_memory(
            source,
            self.folder,
            self.space,
            metrics,
            self.earlier,
            partial,
            self.warnings,
            study.prune,
            study.written_order,
        )
        return encode([one.to_json() for one in found])
