"""Writes sums.jsonl: small word problems, made from a few model-written patterns."""

import json
import random
from pathlib import Path

PATTERNS = [
    ("A shelf holds {a} books, and {b} more are added. How many books are there now?", 1),
    ("A bus carries {a} people, and {b} more get on. How many people are on the bus?", 1),
    ("A farm has {a} hens and {b} ducks. How many birds does it have?", 1),
    ("A box has {a} pens, and {b} are taken out. How many pens are left?", -1),
    ("A pond has {a} frogs, and {b} hop away. How many frogs stay?", -1),
]

rows = [
    {"question": pattern.format(a=a, b=b), "answer": str(a + sign * b)}
    for pattern, sign in PATTERNS
    for a in range(10, 40)
    for b in range(2, 10)
]
chosen = random.Random(0).sample(rows, 400)
Path(__file__).with_name("sums.jsonl").write_text("".join(json.dumps(row) + "\n" for row in chosen))
