"What the tests of `classify` share."

import csv
from pathlib import Path

EXPECTED = [("a.jpg", 1, "L"), ("b.pdf", 1, "L"), ("b.pdf", 2, "L_mirror"), ("b.pdf", 3, "L_mirror")]


def rows(out="pages.csv", separator=","):
    with Path(out).open(encoding="utf-8-sig", newline="") as file:
        return list(csv.DictReader(file, delimiter=separator))


def answers(out="pages.csv", separator=","):
    return [(Path(row["path"]).name, int(row["page"]), row["label"]) for row in rows(out, separator)]
