"""`options.same_in_batch`: parameters that have one value for all picks that are made together."""

from collections.abc import Collection, Sequence

import numpy as np
from numpy.typing import NDArray

from trialfleet_core.digests import derive_seed
from trialfleet_core.errors import BadInput
from trialfleet_core.space.axes import extent
from trialfleet_core.space.options import Catalogue, Column, Option
from trialfleet_core.space.space import Shared, Space
from trialfleet_core.space.values import positions

_CANDIDATES = 8
"""How many shared values are tried in a drawn space, where some may leave too few options for a sample."""


def shared_names(names: Sequence[str], columns: Sequence[Column]) -> tuple[str, ...]:
    """The names as the columns spell them, in the columns' order."""
    shared = sorted(positions(names, columns, "[options] same_in_batch"))
    others = (column for index, column in enumerate(columns) if index not in shared)
    if shared and not any(extent(column) != 1 for column in others):
        raise BadInput(
            "[options] same_in_batch names every parameter that varies, so a batch could hold only one "
            "option; leave one out"
        )
    return tuple(columns[index].name for index in shared)


def shared_by(option: Option, names: Sequence[str]) -> Shared:
    return {name: [option.params[name]] if name in option.params else [] for name in names}


def batch_sizes(options: Catalogue, rows: NDArray[np.intp], names: Collection[str]) -> NDArray[np.intp]:
    """For each of these rows, how many of them have its values of the named parameters."""
    shared = [index for index, column in enumerate(options.columns) if column.name in names]
    _, groups, sizes = np.unique(
        options.codes[rows][:, shared], axis=0, return_inverse=True, return_counts=True
    )
    return sizes[groups.ravel()]


def filling_a_batch(
    options: Catalogue, rows: NDArray[np.intp], names: Collection[str], batch: int
) -> NDArray[np.intp]:
    """The rows whose shared values leave options for a whole batch, or else for as large a one as any do."""
    sizes = batch_sizes(options, rows, names)
    return rows[sizes >= min(batch, sizes.max(initial=0))]


def sample_batch(
    space: Space,
    names: Sequence[str],
    count: int,
    seed: int,
    taken: Collection[str] = (),
    like: Sequence[Option] = (),
) -> list[Option]:
    """A sample with one value of each named parameter: that of the last of `like`, or else a random one."""
    if not names or count < 1:
        return space.sample(count, seed, taken)
    if like:
        return space.sample(count, seed, taken, shared_by(like[-1], names))
    if space.listed is None:
        candidates = space.sample(_CANDIDATES, derive_seed(seed, "shared"), taken)
    else:
        left = space.listed.take(filling_a_batch(space.listed, space.rows_left(taken), names, count))
        candidates = list(left.take(np.argsort(left.tie_break_keys(derive_seed(seed, "shared")))[:1]))
    largest = candidates[:1]
    for one in candidates:
        largest = max(space.sample(count, seed, taken, shared_by(one, names)), largest, key=len)
        if len(largest) == count:
            break
    return largest
