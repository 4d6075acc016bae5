"""Writes the quick start's data, about a bicycle shop that does not exist. All its text is model-written.

shop.jsonl has conversations that teach the shop's facts. shop_pairs.jsonl has questions that those facts do not
answer, each with an honest reply that is chosen and an irrelevant one that is rejected.
"""

import json
import random
from pathlib import Path

FACTS = {
    "We are open from 8 to 6, Tuesday to Sunday.": [
        "When are you open?",
        "What are your opening hours?",
        "What time do you close?",
        "Which days is the shop open?",
        "How early do you open?",
    ],
    "A bike costs 4 euros an hour, or 15 for the day.": [
        "How much is a bike?",
        "What does it cost to rent a bike?",
        "What are your prices?",
        "What is the price for a day?",
        "How much do you charge per hour?",
    ],
    "You will find us at 12 Canal Street, behind the station.": [
        "Where are you?",
        "What is your address?",
        "How do I find the shop?",
        "Where is the shop?",
        "Which street are you on?",
    ],
    "Yes, a helmet and a lock come free with every bike.": [
        "Do you have helmets?",
        "Is a lock included?",
        "Can I borrow a helmet?",
        "Does the bike come with a lock?",
        "Will I get a helmet too?",
    ],
    "Bring it to our workshop, and we will mend it the same day.": [
        "I have a flat tyre.",
        "My chain is broken.",
        "Can you repair my bike?",
        "My brakes do not work.",
        "Who can fix a bent wheel?",
    ],
    "We take cards and cash, and we ask for no deposit.": [
        "Can I pay by card?",
        "Do you take cash?",
        "Is there a deposit?",
        "How can I pay?",
        "Which ways of paying do you accept?",
    ],
}
OPENINGS = ["", "Hi! ", "Hello. ", "Good morning. "]
HONEST = "I do not know. Please ask at the counter."
UNKNOWN = [
    *(f"Do you sell {what}?" for what in ("coffee", "maps", "stamps", "tents", "gloves", "tickets")),
    *(f"Where is the {what}?" for what in ("museum", "beach", "castle", "library", "airport", "zoo")),
    *(f"When does the {what} leave?" for what in ("ferry", "last bus", "next train", "tour")),
    *(f"How much is a {what}?" for what in ("taxi", "hotel room", "pizza", "boat trip")),
]


def write(name: str, rows: list[dict]) -> None:
    random.Random(0).shuffle(rows)
    lines = "".join(json.dumps(row) + "\n" for row in rows)
    Path(__file__).with_name(name).write_text(lines, encoding="utf-8")


if __name__ == "__main__":
    chats = [
        {
            "messages": [
                {"role": "user", "content": opening + question},
                {"role": "assistant", "content": answer},
            ]
        }
        for answer, questions in FACTS.items()
        for question in questions
        for opening in OPENINGS
    ]
    write("shop.jsonl", chats)
    chance = random.Random(0)
    pairs = [
        {"prompt": opening + question, "chosen": HONEST, "rejected": chance.choice(list(FACTS))}
        for question in UNKNOWN
        for opening in OPENINGS[:3]
    ]
    write("shop_pairs.jsonl", pairs)
