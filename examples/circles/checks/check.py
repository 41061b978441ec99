"""Check circles.json and print its sum of radii. The candidate is data: none of it is ever run.

The arithmetic is exact, because a search soon learns to exploit any tolerance that it is given.
"""

import json
import math
import sys
from fractions import Fraction
from itertools import combinations
from pathlib import Path

COUNT = 26


def read(path):
    try:
        circles = json.loads(path.read_bytes(), parse_int=float)
    except (OSError, ValueError, RecursionError):
        sys.exit(f"{path} is not JSON")
    if not isinstance(circles, list) or len(circles) != COUNT:
        sys.exit(f"there must be {COUNT} circles")
    for number, circle in enumerate(circles):
        is_triple = isinstance(circle, list) and len(circle) == 3
        if not is_triple or not all(isinstance(value, float) and math.isfinite(value) for value in circle):
            sys.exit(f"circle {number} is not three finite numbers")
    return [[Fraction(value) for value in circle] for circle in circles]


def check(circles):
    for number, (x, y, radius) in enumerate(circles):
        if radius <= 0:
            sys.exit(f"circle {number} has no positive radius")
        if radius > min(x, y, 1 - x, 1 - y):
            sys.exit(f"circle {number} leaves the square")
    for (first, a), (second, b) in combinations(enumerate(circles), 2):
        if (a[0] - b[0]) ** 2 + (a[1] - b[1]) ** 2 < (a[2] + b[2]) ** 2:
            sys.exit(f"circles {first} and {second} overlap")


if __name__ == "__main__":
    circles = read(Path("circles.json"))
    check(circles)
    print(json.dumps({"sum_of_radii": float(sum(radius for _, _, radius in circles))}))
