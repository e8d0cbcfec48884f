"""Writes the files of docs/tutorial.md into the working folder: dates as people write them, and in ISO form."""

import csv
import datetime
import json
import random
from pathlib import Path

rng = random.Random(0)


def ordinal(day):
    suffix = "th" if 10 < day < 14 else {1: "st", 2: "nd", 3: "rd"}.get(day % 10, "th")
    return f"{day}{suffix}"


FORMATS = [
    lambda date: f"{date:%B} {date.day}, {date.year}",
    lambda date: f"{date.day} {date:%B} {date.year}",
    lambda date: f"the {ordinal(date.day)} of {date:%B}, {date.year}",
    lambda date: f"{date:%a}, {date.day} {date:%b} {date.year}",
    lambda date: f"{date.day}.{date.month}.{date.year}",
]
# No date comes twice, so the held-out ones are new to the model.
days = iter(rng.sample(range(25_000), 1_000))


def rows(count, formats):
    dates = [datetime.date(1960, 1, 1) + datetime.timedelta(next(days)) for _ in range(count)]
    return [{"question": f"ISO date: {rng.choice(formats)(date)}", "answer": str(date)} for date in dates]


with Path("examples.csv").open("w", newline="") as file:
    writer = csv.writer(file)
    writer.writerow(["Question", "Answer"])
    writer.writerows(row.values() for row in rows(48, FORMATS[:1]))
for name, count in (("practice.jsonl", 256), ("test.jsonl", 100)):
    Path(name).write_text("".join(json.dumps(row) + "\n" for row in rows(count, FORMATS)))
