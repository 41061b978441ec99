"""Noticing that an agent repeats one call without progress."""

from collections import deque

_VARYING_FACTOR = 4


class Repetition:
    """Progress is a changed tree, or another result. Two calls made in alternation count as repeated too.

    A result may vary without progress, as a timing does, so then a call may come `_VARYING_FACTOR` times as
    often.
    """

    def __init__(self, limit: int) -> None:
        self._limit, self.most_without_equal_results = limit, _VARYING_FACTOR * limit
        self._calls: deque[int] = deque(maxlen=2 * self.most_without_equal_results)
        self._results: deque[int] = deque(maxlen=2 * limit)

    def add(self, call: str, result: str, tree: object) -> int | None:
        """Return how often the call has been repeated, if that is too often."""
        self._calls.append(same_call := hash((call, tree)))
        self._results.append(same_result := hash((call, result, tree)))
        if (count := self._results.count(same_result)) >= self._limit:
            return count
        count = self._calls.count(same_call)
        return count if count >= self.most_without_equal_results else None
