"""The proposer: perturb the packing and optimise it locally, a few times, and write the best new result.

A packing is a flat list, x, y, radius, x, y, radius and so on. The optimiser rewards large radii and
penalises overlap. The penalty is raised in stages, and finally the circles are shrunk until none overlaps.
"""

import json
import math
import random
import sys
from collections import deque
from itertools import combinations
from operator import mul
from pathlib import Path

FILE = Path("circles.json")
SOFT, HARDER = 30, (300, 3e3, 3e4, 3e5)
SAME = 1e-6  # sums that are closer than this belong to one arrangement


def circles(packing):
    return list(zip(packing[::3], packing[1::3], packing[2::3], strict=True))


def gap(a, b):
    return math.dist(a[:2], b[:2]) - a[2] - b[2]


def dot(a, b):
    return sum(map(mul, a, b))


def plus(a, factor, b):
    return [x + factor * y for x, y in zip(a, b, strict=True)]


def energy(packing, hardness, pairs):
    """The cost of overlap less the sum of radii, and its gradient."""
    overlap, slope = 0.0, [0.0, 0.0, -1.0] * (len(packing) // 3)
    for i in range(0, len(packing), 3):
        for axis in (i, i + 1):
            side = 1 if packing[axis] > 0.5 else -1
            if (depth := packing[i + 2] + side * (packing[axis] - 0.5) - 0.5) > 0:
                overlap += depth * depth
                slope[axis] += hardness * depth * side
                slope[i + 2] += hardness * depth
    for i, j in pairs:
        dx, dy = packing[i] - packing[j], packing[i + 1] - packing[j + 1]
        distance = math.hypot(dx, dy) or 1e-12
        if (depth := packing[i + 2] + packing[j + 2] - distance) > 0:
            overlap += depth * depth
            force = hardness * depth
            for axis, push in ((0, force * dx / distance), (1, force * dy / distance)):
                slope[i + axis] -= push
                slope[j + axis] += push
            slope[i + 2] += force
            slope[j + 2] += force
    return hardness * overlap / 2 - sum(packing[2::3]), slope


def direction(slope, memory, hardness):
    """Limited-memory BFGS: the slope, corrected by the curvature that the last few steps met."""
    weights = []
    for step, change, curvature in reversed(memory):
        weights.append(dot(step, slope) / curvature)
        slope = plus(slope, -weights[-1], change)
    scale = memory[-1][2] / dot(memory[-1][1], memory[-1][1]) if memory else 0.1 / hardness
    slope = [scale * value for value in slope]
    for step, change, curvature in memory:
        slope = plus(slope, weights.pop() - dot(change, slope) / curvature, step)
    return slope


def settle(packing, hardness, steps=200):
    """The nearest minimum of the energy, as (energy, packing)."""
    memory = deque(maxlen=4)
    for count in range(steps):
        if count % 10 == 0:
            every = combinations(enumerate(circles(packing)), 2)
            pairs = [(3 * i, 3 * j) for (i, a), (j, b) in every if gap(a, b) < 0.15]
            value, slope = energy(packing, hardness, pairs)
        uphill = direction(slope, memory, hardness)
        length = 0.02 / max(0.02, *map(abs, uphill))
        while (trial := energy(moved := plus(packing, -length, uphill), hardness, pairs))[0] > value:
            length /= 2
        step, change = plus(moved, -1, packing), plus(trial[1], -1, slope)
        if (curvature := dot(step, change)) > 1e-30:
            memory.append((step, change, curvature))
        packing, (value, slope) = moved, trial
        if dot(slope, slope) < 1e-5:
            break
    return value, packing


def disturb(packing, draw):
    """One move, and its description."""
    if draw.random() < 0.5:
        reach = draw.uniform(0.02, 0.1)
        shaken = [v for x, y, r in circles(packing) for v in (draw.gauss(x, reach), draw.gauss(y, reach), r)]
        return shaken, f"shake every circle by {reach:.2f}"
    number = draw.randrange(len(packing) // 3)
    x, y = draw.random(), draw.random()
    moved = [*packing[: 3 * number], x, y, 0.02, *packing[3 * number + 3 :]]
    return moved, f"move circle {number} to ({x:.2f}, {y:.2f})"


def separated(packing):
    """Shrink each circle by half of its deepest overlap, plus a margin for rounding."""
    for hardness in HARDER:
        _, packing = settle(packing, hardness)
    every = circles(packing)
    for a in every:
        x, y, radius = a
        radius += min(0, *(gap(a, b) / 2 for b in every if b is not a))
        yield [round(x, 9), round(y, 9), round(min(radius, x, y, 1 - x, 1 - y) - 2e-9, 9)]


def main():
    draw = random.Random(json.load(sys.stdin)["seed"])
    incumbent = json.loads(FILE.read_text())
    _, start = settle([value for circle in incumbent for value in circle], SOFT)
    moves = [disturb(start, draw) for _ in range(int(sys.argv[1]))]
    for (_, packing), move in sorted((settle(packing, SOFT), move) for packing, move in moves):
        candidate = list(separated(packing))
        if abs(sum(new[2] - old[2] for new, old in zip(candidate, incumbent, strict=True))) > SAME:
            FILE.write_text("[\n" + ",\n".join(map(json.dumps, candidate)) + "\n]\n")
            print(json.dumps({"hypothesis": f"{move.capitalize()}, and let them settle"}))
            return
    print(json.dumps({"hypothesis": "Every move led back to the same packing"}))


if __name__ == "__main__":
    main()
