"""Times decode's loads with kvferry and with NixlConnector, on the same requests, in turns.

The model has random weights and little arithmetic, but the cache of a real one: 64 KiB a token.
"""

import argparse
import contextlib
import json
import os
import random
import signal
import statistics
import sys
import tempfile
from collections import defaultdict
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import transformers
from servers import KVFERRY, Server, free_port, vllm

CONNECTORS = {
    "Kvferry": KVFERRY,
    "Nixl": {"kv_connector": "NixlConnector", "kv_buffer_device": "cpu"},
}
PROMPT_TOKENS = (50, 250, 1000)
PREFILL_TPS = (1, 2)
ROUNDS_TO_WARM_UP = 1


def write_model(folder: Path) -> None:
    config = transformers.LlamaConfig(
        vocab_size=1000,
        hidden_size=64,
        intermediate_size=64,
        num_hidden_layers=16,
        num_attention_heads=8,
        head_dim=64,
    )
    transformers.AutoModelForCausalLM.from_config(config).save_pretrained(folder)


def start(folder: Path, connector: str, role: str, tp: int) -> Server:
    transfer = {**CONNECTORS[connector], "kv_role": role}
    if role == "kv_consumer":
        transfer |= {"kv_connector": connector, "kv_connector_module_path": "timed"}
    variables = {
        "TIMES": str(folder / connector),
        "VLLM_NIXL_SIDE_CHANNEL_HOST": "127.0.0.1",
        "VLLM_NIXL_SIDE_CHANNEL_PORT": str(free_port()),
    }
    flags = f"--skip-tokenizer-init --no-enable-prefix-caching --tensor-parallel-size {tp}"
    return vllm(str(folder), transfer, flags.split(), variables)


def serve(prefill: Server, decode: Server, prompt: list[int]) -> Any:
    request = {"prompt": prompt, "temperature": 0, "ignore_eos": True, "return_token_ids": True}
    first = {**request, "max_tokens": 1, "kv_transfer_params": {"do_remote_decode": True}}
    fields = prefill.post("/v1/completions", first)["kv_transfer_params"]
    second = {**request, "max_tokens": 8, "kv_transfer_params": fields}
    return decode.post("/v1/completions", second)["choices"][0]["token_ids"]


@contextlib.contextmanager
def running(server: Server) -> Iterator[None]:
    """Servers are stopped between their turns, since NIXL's threads spin even while idle."""
    server.signal(signal.SIGCONT)
    yield
    server.signal(signal.SIGSTOP)


def take_times(path: Path) -> Iterator[tuple[str, float]]:
    lines = path.read_text().splitlines()
    os.truncate(path, 0)
    return map(json.loads, lines)


def measure(folder: Path, servers: dict[tuple[str, int], Server], rounds: int) -> None:
    """`servers` has each connector's prefill by its TP, and its decode at 0."""
    times: dict[tuple[object, ...], list[float]] = defaultdict(list)
    cases = [(tp, tokens) for tp in PREFILL_TPS for tokens in PROMPT_TOKENS]
    for round_number in range(-ROUNDS_TO_WARM_UP, rounds):
        for tp, tokens in cases:
            prompt, answers = random.choices(range(1000), k=tokens), []
            for name in sorted(CONNECTORS, reverse=round_number % 2 == 0):
                with running(servers[name, tp]), running(servers[name, 0]):
                    answers.append(serve(servers[name, tp], servers[name, 0], prompt))
                for kind, seconds in take_times(folder / name):
                    case = (tp, tokens) if kind == "load" else ()
                    times[name, *case] += [seconds] * (round_number >= 0)
            if answers[0] != answers[1]:
                raise SystemExit(f"the connectors gave different answers: {answers}")

    def row(label: str, case: tuple[int, ...]) -> None:
        ours, theirs = (1e3 * statistics.median(times[name, *case]) for name in CONNECTORS)
        print(f"{label:<36}{ours:>10.3f}{theirs:>10.3f}{ours / theirs:>8.2f}")

    print(f"{'median, in ms':<36}{'kvferry':>10}{'NIXL':>10}{'ratio':>8}")
    for tp, tokens in cases:
        row(f"load of {tokens} tokens, TP{tp} to TP1", (tp, tokens))
    row("connector's part of a decode step", ())


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--rounds", type=int, default=15)
    args = parser.parse_args()
    signal.signal(signal.SIGTERM, lambda *_: sys.exit(1))
    with contextlib.ExitStack() as stack:
        folder = Path(stack.enter_context(tempfile.TemporaryDirectory()))
        write_model(folder)
        servers = {}
        for name in CONNECTORS:
            for tp in (0, *PREFILL_TPS):
                role = "kv_producer" if tp else "kv_consumer"
                servers[name, tp] = stack.enter_context(start(folder, name, role, tp or 1))
        for server in servers.values():
            server.wait().signal(signal.SIGSTOP)
        measure(folder, servers, args.rounds)


if __name__ == "__main__":
    main()
