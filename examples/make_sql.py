"""Writes sql.jsonl, the demo's data: text-to-SQL rows made from model-written tables and sentence patterns."""

import json
import random
from pathlib import Path

ROWS = 600
# For each table: the values of its text columns, and the ranges of its number columns.
TABLES = {
    "books": (
        {"genre": ["poetry", "crime", "history"], "language": ["Dutch", "Polish", "Welsh"]},
        {"pages": (40, 900), "price": (3, 60)},
    ),
    "flights": (
        {"origin": ["Oslo", "Lima", "Cairo"], "status": ["late", "landed", "boarding"]},
        {"seats": (20, 400), "distance": (90, 9000)},
    ),
    "plants": (
        {"soil": ["clay", "sand", "peat"], "colour": ["red", "white", "blue"]},
        {"height": (2, 300), "age": (1, 80)},
    ),
    "orders": (
        {"city": ["Porto", "Kyoto", "Accra"], "payment": ["cash", "card", "invoice"]},
        {"total": (5, 999), "items": (1, 40)},
    ),
    "bridges": (
        {"river": ["Rhine", "Nile", "Volga"], "material": ["steel", "stone", "wood"]},
        {"span": (10, 1500), "year": (1700, 2020)},
    ),
}
SELECTIONS = [
    ("How many {table} have", "COUNT(*)"),
    ("Count the {table} with", "COUNT(*)"),
    ("List the {column} of {table} with", "{column}"),
    ("What is the highest {column} among {table} with", "MAX({column})"),
    ("What is the lowest {column} among {table} with", "MIN({column})"),
    ("Give the average {column} of {table} with", "AVG({column})"),
]
COMPARISONS = {"under": "<", "below": "<", "over": ">", "above": ">", "of exactly": "="}


def make_row(chance: random.Random) -> dict[str, str]:
    table, (texts, numbers) = chance.choice(list(TABLES.items()))
    names = {"table": table, "column": chance.choice(list(numbers))}
    opening, selected = (pattern.format(**names) for pattern in chance.choice(SELECTIONS))
    tested = chance.choice([name for name in (*texts, *numbers) if name != names["column"]])
    if tested in texts:
        value = chance.choice(texts[tested])
        words, condition = f"the {tested} {value}", f'{tested} = "{value}"'
    else:
        (comparison, sign), number = (
            chance.choice(list(COMPARISONS.items())),
            chance.randint(*numbers[tested]),
        )
        words, condition = f"{tested} {comparison} {number}", f"{tested} {sign} {number}"
    return {
        "question": f"{opening} {words}{'?' if opening.startswith(('How', 'What')) else '.'}",
        "context": f"{table}({', '.join([*texts, *numbers])})",
        "answer": f"SELECT {selected} FROM {table} WHERE {condition}",
    }


if __name__ == "__main__":
    chance, lines = random.Random(0), {}
    while len(lines) < ROWS:
        lines[json.dumps(make_row(chance))] = None
    Path(__file__).with_name("sql.jsonl").write_text("\n".join(lines) + "\n", encoding="utf-8")
