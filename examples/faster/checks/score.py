"""Compare answers.json with the right answers. It runs in its own sandbox, which has no textkit.py."""

import json
import sys
from collections import Counter, defaultdict
from pathlib import Path

sys.path.append(".")
from workload import words_for


def expected(words):
    counts, groups = Counter(words), defaultdict(list)
    for word in sorted(counts):
        groups["".join(sorted(word))].append(word)
    return {
        "distinct": list(counts),
        "commonest": sorted(map(list, counts.items()), key=lambda pair: (-pair[1], pair[0]))[:100],
        "anagrams": {
            word: [other for other in group if other != word]
            for group in groups.values()
            for word in group
            if len(group) > 1
        },
    }


answers = json.loads(Path("answers.json").read_text())
for name, right in expected(words_for(json.load(sys.stdin)["seed"])).items():
    if not isinstance(answers, dict) or answers.get(name) != right:
        sys.exit(f"Error: {name} gives a wrong answer")
