"""The few rows of a large forecast that are worth recording for an allocator to choose from."""

from dataclasses import replace

from trialfleet_workers.allocators.improvement import ExpectedImprovement
from trialfleet_workers.plugins.interfaces import AllocateRequest


def shortlist(request: AllocateRequest, size: int) -> list[int]:
    """`size` rows of `request.options`, ascending: at least `request.batch`, and at most all of them."""
    size = min(max(size, request.batch), len(request.options))
    return sorted(ExpectedImprovement().rows(replace(request, batch=size)))
