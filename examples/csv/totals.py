"""Adds up revenue by region. Usage: totals.py SALES.csv TOTALS.csv"""

import csv
import sys
from collections import defaultdict
from decimal import Decimal


def main(source: str, target: str) -> None:
    revenue: dict[str, Decimal] = defaultdict(Decimal)
    with open(source, newline="", encoding="utf-8-sig") as sales:
        for row in csv.DictReader(sales):
            revenue[row["region"]] += int(row["units"]) * Decimal(row["price"])
    with open(target, "w", newline="", encoding="utf-8") as totals:
        writer = csv.writer(totals, lineterminator="\n")
        writer.writerow(["region", "revenue"])
        writer.writerows(sorted(revenue.items()))


if __name__ == "__main__":
    main(*sys.argv[1:])
