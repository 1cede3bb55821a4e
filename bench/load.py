#!/usr/bin/env python3
"""Measure kvferry under load: its rate, a small request beside a large one, growth, and checksums.

    load.py --kvferry target/release/kvferry [--baseline OLD] [--rounds 3]

Each figure is the median over rounds that alternate between the cases. With --baseline, another
build runs the first two cases too. Growth needs 10 GiB of free memory.
"""

import argparse
import statistics
import sys
from collections import defaultdict

from compare import Row, measure

WAYS = {
    "engine": "--path local --memory engine",
    "caller": "--path local --memory caller",
    "tcp": "--path tcp --memory caller",
}
COMPARED = {
    "rate": "--workload block --in-flight 1000 --requests 100000",
    "beside": "--workload small --beside-llama --requests 3000",
}
GROWING = {
    "4k tokens": "--workload qwen3 --tokens 4000 --requests 10",
    "40k tokens": "--workload qwen3 --tokens 40000 --requests 3 --warm-ups 1",
    "100 sessions": "--workload small --tokens 4096 --in-flight 100 --requests 4000",
    "1,000 sessions": "--workload small --tokens 4096 --in-flight 1000 --requests 4000",
}
LANES = {
    "mapped": "--lane mapped",
    "read": "--lane read --memory caller",
    "packed": "--lane packed --memory caller",
    "put": "--lane put",
    "tcp": WAYS["tcp"],
}

Rows = dict[tuple[str, str], list[Row]]


def run_rounds(args: argparse.Namespace) -> Rows:
    rows: Rows = defaultdict(list)

    def bench(kvferry: str, flags: str) -> list[Row]:
        return measure(kvferry, "bench", "--json", *flags.split())

    for round_number in range(args.rounds):
        print(f"round {round_number + 1} of {args.rounds}", file=sys.stderr)
        for way, route in WAYS.items():
            for case, flags in (COMPARED | GROWING).items():
                rows[way, case] += bench(args.kvferry, f"{route} {flags}")
                if args.baseline and case in COMPARED:
                    rows[way, f"baseline {case}"] += bench(args.baseline, f"{route} {flags}")
        for lane, route in LANES.items():
            rows[lane, "plain"] += bench(args.kvferry, route)
            rows[lane, "checked"] += bench(args.kvferry, f"{route} --checksums")
    return rows


def line(label: str, cells: list[str]) -> None:
    print(label.ljust(48) + "".join(cell.rjust(10) for cell in cells))


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--kvferry", required=True, help="the binary")
    parser.add_argument("--baseline", help="another build's binary")
    parser.add_argument("--rounds", type=int, default=3)
    args = parser.parse_args()
    rows = run_rounds(args)

    def median(way: str, case: str, field: str) -> float:
        return float(statistics.median(row[field] for row in rows[way, case]))

    def ratio(way: str, case: str, other: str, field: str) -> float:
        return median(way, case, field) / median(way, other, field)

    def overhead(way: str, case: str) -> str:
        return f"{max(max(row['overhead_bytes']) for row in rows[way, case]) / 2**20:.0f}"

    line("", list(WAYS))
    for label, case, field in [
        ("one-block deliveries a second", "rate", "per_second"),
        ("p99 of small beside llama, us", "beside", "p99_us"),
    ]:
        line(label, [f"{median(way, case, field):,.0f}" for way in WAYS])
        if args.baseline:
            cells = [f"{ratio(way, case, f'baseline {case}', field):.2f}x" for way in WAYS]
            line("  against the baseline", cells)
    for before, after in [("4k tokens", "40k tokens"), ("100 sessions", "1,000 sessions")]:
        cells = [f"{ratio(way, before, after, 'gb_per_s') - 1:+.0%}" for way in WAYS]
        line(f"time a byte, {before} to {after}", cells)
        for case in (before, after):
            line(f"  MiB outside the pools, {case}", [overhead(way, case) for way in WAYS])
    line("", list(LANES))
    cells = [f"{ratio(lane, 'checked', 'plain', 'p50_us') - 1:+.0%}" for lane in LANES]
    line("time that checksums add to qwen3", cells)


if __name__ == "__main__":
    main()
