#!/usr/bin/env python3
"""Measure what tracing adds to a delivery, with every delivery traced and a live collector.

    tracing.py --kvferry target/release/kvferry --collector path/to/rotel-agent

First by KVCR's method: 16 blocks of 4 KiB, 20 warm-ups, 200 deliveries, and five runs with the
levels rotated. Runs differ by more than tracing costs, so traced and untraced deliveries are then
interleaved in pairs, and the median difference is reported.
"""

import argparse
import json
import os
import socket
import statistics
import subprocess
import time

LEVELS = ["off", "low", "medium"]
RUNS = 5
# Milliseconds between exports. A short run is over before the default one, so the second makes the
# exporter and the collector compete with the deliveries.
DEFAULT_DELAY, BUSY_DELAY = 500, 5
COLLECTOR = "127.0.0.43"
HTTP_PORT = 14318


def bench(kvferry: str, workload: str, level: str, delay: int, *flags: str) -> dict[str, float]:
    command = [kvferry, "bench", "--json", "--transport", "ucx", "--warm-ups", "20"]
    command += ["--requests", "200", "--workload", workload, "--trace-level", level, *flags]
    endpoint = {"OTEL_EXPORTER_OTLP_ENDPOINT": f"http://{COLLECTOR}:{HTTP_PORT}"}
    environment = os.environ | endpoint | {"OTEL_BSP_SCHEDULE_DELAY": str(delay)}
    done = subprocess.run(command, env=environment, stdout=subprocess.PIPE, check=True)
    row: dict[str, float] = json.loads(done.stdout)
    if row["dropped_telemetry"]:
        raise SystemExit("the collector did not take every span, so the figures would flatter")
    return row


def await_collector() -> None:
    for _ in range(1000):
        with socket.socket() as probe:
            if probe.connect_ex((COLLECTOR, HTTP_PORT)) == 0:
                return
        time.sleep(0.01)
    raise SystemExit("the collector does not listen")


def rotate(kvferry: str, delay: int) -> None:
    times: dict[str, list[float]] = {level: [] for level in LEVELS}
    for run in range(RUNS):
        for level in LEVELS[run % 3 :] + LEVELS[: run % 3]:
            times[level].append(bench(kvferry, "small", level, delay)["p50_us"])
    for level, runs in times.items():
        spread = f"{min(runs):.1f} to {max(runs):.1f}, export every {delay} ms"
        print(f"rotated  small {level:6} {statistics.median(runs):8.1f} us (runs: {spread})")


def measure(kvferry: str) -> None:
    rotate(kvferry, DEFAULT_DELAY)
    rotate(kvferry, BUSY_DELAY)
    for workload, level in [("small", "low"), ("small", "medium"), ("qwen3", "low")]:
        paired = (kvferry, workload, level, BUSY_DELAY, "--against-untraced")
        rows = [bench(*paired) for _ in range(RUNS)]
        added = statistics.median(row["tracing_adds_us"] for row in rows)
        share = added / statistics.median(row["p50_us"] for row in rows)
        print(f"paired   {workload} {level:6} {added:+8.1f} us ({share:+.1%})")


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--kvferry", required=True, help="the release binary")
    parser.add_argument("--collector", required=True, help="rotel-agent, from PyPI's rotel")
    args = parser.parse_args()
    flags = f"start --exporter blackhole --otlp-grpc-endpoint {COLLECTOR}:{HTTP_PORT - 1}"
    flags += f" --otlp-http-endpoint {COLLECTOR}:{HTTP_PORT}"
    with subprocess.Popen([args.collector, *flags.split()], stdout=subprocess.DEVNULL) as collector:
        try:
            await_collector()
            measure(args.kvferry)
        finally:
            collector.kill()


if __name__ == "__main__":
    main()
