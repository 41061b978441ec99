"""Branin and Hartmann-6, both to be minimised. As a program: functions.py NAME X1 X2 ..."""

import math
import sys

_HEIGHTS = (1.0, 1.2, 3.0, 3.2)
_WIDTHS = (
    (10, 3, 17, 3.5, 1.7, 8),
    (0.05, 10, 17, 0.1, 8, 14),
    (3, 3.5, 1.7, 10, 17, 8),
    (17, 8, 0.05, 10, 0.1, 14),
)
_CENTRES = (
    (0.1312, 0.1696, 0.5569, 0.0124, 0.8283, 0.5886),
    (0.2329, 0.4135, 0.8307, 0.3736, 0.1004, 0.9991),
    (0.2348, 0.1451, 0.3522, 0.2883, 0.3047, 0.6650),
    (0.4047, 0.8828, 0.8732, 0.5743, 0.1091, 0.0381),
)


def branin(x: float, y: float) -> float:
    valley = y - 5.1 * (x / (2 * math.pi)) ** 2 + 5 * x / math.pi - 6
    return valley**2 + 10 * (1 - 1 / (8 * math.pi)) * math.cos(x) + 10


def hartmann6(*point: float) -> float:
    return -sum(
        height * math.exp(-sum(w * (x - c) ** 2 for w, x, c in zip(widths, point, centre, strict=True)))
        for height, widths, centre in zip(_HEIGHTS, _WIDTHS, _CENTRES, strict=True)
    )


if __name__ == "__main__":
    value = (branin if sys.argv[1] == "branin" else hartmann6)(*map(float, sys.argv[2:]))
    print(f'{{"value": {value!r}}}')
