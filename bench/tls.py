#!/usr/bin/env python3
"""Time the built-in TCP with TLS and without, in alternating rounds.

tls.py --kvferry target/release/kvferry
"""

import argparse
import json
import os
import statistics
import subprocess
import tempfile
from pathlib import Path

WORKLOADS = ["small", "qwen3", "llama", "reshard"]
FILES = {"CERTIFICATE": "old.pem", "KEY": "old.key", "AUTHORITY": "old-authority.pem"}


def microseconds(kvferry: str, workload: str, variables: dict[str, str]) -> float:
    command = [kvferry, "bench", "--json", "--path", "tcp", "--transport", "tcp"]
    command += ["--workload", workload, "--memory", "caller"]
    done = subprocess.run(command, env=os.environ | variables, stdout=subprocess.PIPE, check=True)
    row = json.loads(done.stdout)
    if row["route"] != ("tls" if variables else "socket") or not row["verified"]:
        raise SystemExit(f"the run is not what was asked for: {row}")
    return float(row["p50_us"])


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--kvferry", required=True)
    parser.add_argument("--rounds", type=int, default=5)
    arguments = parser.parse_args()
    with tempfile.TemporaryDirectory() as folder:
        subprocess.run([Path(__file__).parents[1] / "tests/certificates", folder], check=True)
        tls = {f"KVFERRY_TLS_{name}": f"{folder}/{file}" for name, file in FILES.items()}
        print(f"{'µs':<10}{'plain':>10}{'TLS':>10}{'speed':>8}  range")
        for workload in WORKLOADS:
            rounds = [
                [microseconds(arguments.kvferry, workload, it) for it in ({}, tls)]
                for _ in range(arguments.rounds)
            ]
            plain, encrypted = (statistics.median(it) for it in zip(*rounds, strict=True))
            speeds = sorted(first / second for first, second in rounds)
            spread = f"{statistics.median(speeds):>8.2f}  {speeds[0]:.2f} to {speeds[-1]:.2f}"
            print(f"{workload:<10}{plain:>10.0f}{encrypted:>10.0f}{spread}", flush=True)


if __name__ == "__main__":
    main()
