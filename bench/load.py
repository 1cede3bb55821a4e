#!/usr/bin/env python3
"""Measure kvferry under load: its rate, a small request beside a large one, and growth.

    load.py --kvferry target/release/kvferry [--rounds 3]

Each figure is the median over rounds that alternate between the cases. Growth needs 10 GiB of
free memory.
"""

import argparse
import statistics
import sys
from collections import defaultdict

from compare import Row, measure

WAYS = {
    "mapped": "--path local --memory engine",
    "packed": "--path local --memory caller",
    "tcp": "--path tcp --memory caller",
}
CASES = {
    "rate": "--workload block --in-flight 1000 --requests 200000",
    "beside": "--workload small --beside-llama --requests 3000",
    "4k tokens": "--workload qwen3 --tokens 4000 --requests 10",
    "40k tokens": "--workload qwen3 --tokens 40000 --requests 3 --warm-ups 1",
    "100 sessions": "--workload small --tokens 4096 --in-flight 100 --requests 4000",
    "1,000 sessions": "--workload small --tokens 4096 --in-flight 1000 --requests 4000",
}


def run_rounds(kvferry: str, rounds: int) -> dict[tuple[str, str], list[Row]]:
    rows: dict[tuple[str, str], list[Row]] = defaultdict(list)
    for round_number in range(rounds):
        print(f"round {round_number + 1} of {rounds}", file=sys.stderr)
        for way, route in WAYS.items():
            for case, flags in CASES.items():
                words = f"bench --json --transport ucx {route} {flags}".split()
                rows[way, case] += measure(kvferry, *words)
    return rows


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--kvferry", required=True, help="the binary")
    parser.add_argument("--rounds", type=int, default=3)
    args = parser.parse_args()
    rows = run_rounds(args.kvferry, args.rounds)

    def median(way: str, case: str, field: str) -> float:
        return float(statistics.median(row[field] for row in rows[way, case]))

    def growth(way: str, before: str, after: str) -> str:
        return f"{median(way, before, 'gb_per_s') / median(way, after, 'gb_per_s') - 1:+.0%}"

    def overhead(way: str, case: str) -> str:
        return f"{max(max(row['overhead_bytes']) for row in rows[way, case]) / 2**20:.0f}"

    def line(label: str, cells: list[str]) -> None:
        print(label.ljust(48) + "".join(cell.rjust(10) for cell in cells))

    line("", list(WAYS))
    line("one-block deliveries a second", [f"{median(w, 'rate', 'per_second'):,.0f}" for w in WAYS])
    line("p99 of small beside llama, us", [f"{median(w, 'beside', 'p99_us'):,.0f}" for w in WAYS])
    for before, after in [("4k tokens", "40k tokens"), ("100 sessions", "1,000 sessions")]:
        line(f"time a byte, {before} to {after}", [growth(w, before, after) for w in WAYS])
        for case in (before, after):
            line(f"  MiB outside the pools, {case}", [overhead(w, case) for w in WAYS])


if __name__ == "__main__":
    main()
