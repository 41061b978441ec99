"""The words of one evaluation. Each has its own seed, so stored answers are of no use."""

import random


def words_for(seed):
    draw = random.Random(seed)
    vocabulary = ["".join(draw.choices("aeinorst", k=draw.randint(3, 6))) for _ in range(1200)]
    return draw.choices(vocabulary, k=12_000)
