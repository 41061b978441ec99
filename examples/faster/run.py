"""Call textkit, and leave its answers for the scorer. The worker times this whole program."""

import json
import sys
from pathlib import Path

import textkit
from workload import words_for

words = words_for(json.load(sys.stdin)["seed"])
answers = {
    "distinct": textkit.distinct(list(words)),
    "commonest": textkit.commonest(list(words), 100),
    "anagrams": textkit.anagrams(list(words)),
}
Path("answers.json").write_text(json.dumps(answers))
