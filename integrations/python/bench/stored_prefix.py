"""The time to a first token: computed, from a restarted disk tier, and from a peer."""

import argparse
import os
import random
import signal
import subprocess
import tempfile
import time

from servers import KVFERRY, Server, until, vllm

TOKENS = "vllm:prompt_tokens_by_source_total"


def measure(name: str, server: Server, prompt: list[int]) -> tuple[float, str]:
    """Returns the seconds to the first token, and the text."""
    body = {"model": "model", "temperature": 0, "ignore_eos": True, "prompt": prompt}
    # A server's first request is slow, whatever it asks.
    server.post("/v1/completions", body | {"prompt": random.choices(range(100, 40_000), k=40)})
    started = time.monotonic()
    server.post("/v1/completions", body | {"max_tokens": 1})
    seconds = time.monotonic() - started
    text: str = server.post("/v1/completions", body | {"max_tokens": 16})["choices"][0]["text"]
    until(lambda: server.metric(TOKENS) == 40 + 2 * len(prompt), "the tokens to be counted")
    loaded = server.metric(TOKENS, source="external_kv_transfer")
    print(f"{name:<24}{seconds:>8.3f} s{loaded:>8.0f} tokens loaded", flush=True)
    return seconds, text


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--tokens", type=int, default=2000)
    prompt = random.Random(0).choices(range(100, 40_000), k=parser.parse_args().tokens)
    command = [os.environ["KVFERRY_TEST_DIRECTORY"], "--port", "0", "--unixsocket", "socket"]
    with (
        tempfile.TemporaryDirectory() as folder,
        subprocess.Popen([*command, "--save", ""], cwd=folder, stdout=subprocess.DEVNULL) as redis,
    ):

        def start(**tiers: str) -> Server:
            store = {"host_bytes": "1GiB", "directory": {"url": f"unix://{folder}/socket"}, **tiers}
            role = {"kv_role": "kv_both", "kv_load_failure_policy": "recompute"}
            settings = {**KVFERRY, **role, "kv_connector_extra_config": {"store": store}}
            return vllm(os.environ["SMOLLM2"], settings)

        try:
            with start(disk_path=folder, disk_bytes="1GiB") as first, start() as second:
                second.wait()
                computed, text = measure("computed", first.wait(), prompt)
                first.process.send_signal(signal.SIGTERM)
                first.process.wait()
                first.start()
                for name, server in (("disk, after a restart", first.wait()), ("peer", second)):
                    seconds, found = measure(name, server, prompt)
                    verdict = "the same text" if found == text else "ANOTHER TEXT"
                    print(f"{'':<24}{computed / seconds:>8.1f} times sooner, with {verdict}")
        finally:
            redis.kill()


if __name__ == "__main__":
    main()
