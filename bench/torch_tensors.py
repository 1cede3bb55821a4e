#!/usr/bin/env python3
"""Time kvferry and NIXL on PyTorch's tensors, between two processes, alone and beside a model.

A request is some blocks of Llama-3.1-8B, head-major as vLLM keeps them for NIXL, at random slots.
It goes to one rank, or is re-sharded to two. The clock runs on the target, from its request until
all has arrived, and every byte is then verified. NIXL's descriptors are built outside the clock.

For the busy columns, the source multiplies matrices without pause, and a request starts ten times
a second. At the default size that is the cache of 40,000 tokens a second, which is about what one
GPU can prefill. A wrong byte or a failure of kvferry is an error. Slowness, or a failure of
NIXL, is not.
"""

import argparse
import importlib.util
import math
import multiprocessing
import os
import statistics
import sys
import threading
import time
from dataclasses import dataclass
from multiprocessing.connection import Connection
from typing import Any, Protocol

import numpy as np
import torch

LAYERS, HEADS, TOKENS, HEAD_DIM = 32, 8, 16, 128
HEAD_BYTES = TOKENS * HEAD_DIM * 2
BLOCK_BYTES = LAYERS * 2 * HEADS * HEAD_BYTES
SHAPES = {"equal layouts": 1, "re-shard, TP 1 to 2": 2}
ALLOCATORS = {"default": "", "expandable": "expandable_segments:True"}
WARM_UPS, ROUNDS = 2, 7
PACE_SECONDS, QUIET_SECONDS = 0.1, 1.0
# Four pairs of processes run, so this keeps the whole under five minutes.
PAIR_SECONDS = 65


@dataclass(frozen=True)
class Result:
    lane: str
    alone: float
    busy: float
    # The share of its rate that the multiplication lost.
    slowdown: float


@dataclass(frozen=True)
class Load:
    device: str
    blocks: int

    def slots(self, request: int, is_source: bool) -> list[int]:
        order = np.random.default_rng([request, is_source]).permutation(self.blocks)
        return [int(slot) for slot in order]

    def computed(self) -> Any:
        """The source's cache, as layers, K and V, slots, heads, tokens and elements."""
        generator = torch.Generator(self.device).manual_seed(0)
        return self.empty(1).random_(generator=generator)

    def empty(self, tp: int) -> Any:
        shape = (LAYERS, 2, self.blocks, HEADS // tp, TOKENS, HEAD_DIM)
        return torch.zeros(shape, dtype=torch.int16, device=self.device)

    def synchronize(self) -> None:
        if self.device != "cpu":
            torch.cuda.current_stream().synchronize()


class End(Protocol):
    def prepare(self, request: int) -> None:
        """Does all that may be done before the clock starts."""

    def run(self) -> str:
        """Serves or fetches the prepared request, and returns the name of its lane."""


class Kvferry:
    def __init__(self, load: Load, caches: list[Any], is_source: bool, pipe: Connection) -> None:
        import kvferry

        attention = kvferry.Component.attention(range(LAYERS), HEADS, HEAD_DIM, "bfloat16")
        model = kvferry.Model("llama", LAYERS, [attention])
        self.load, self.is_source, self.ranks = load, is_source, []
        for rank, cache in enumerate(caches):
            engine = kvferry.Engine(model, tp=len(caches), rank=rank, transport="ucx")
            planes = {
                ("attention", layer, part): cache[layer, index]
                for layer in range(LAYERS)
                for index, part in enumerate("kv")
            }
            self.ranks.append((engine, engine.register(planes)))
        pipe.send(self.ranks[0][0].address)
        self.peer: str = pipe.recv()

    def prepare(self, request: int) -> None:
        import kvferry

        keys = [str(block) for block in range(self.load.blocks)]
        self.id, slots = str(request), self.load.slots(request, self.is_source)
        self.blocks = [kvferry.Blocks(pool, keys, slots) for _, pool in self.ranks]
        if self.is_source:
            self.transfers = [self.ranks[0][0].offer(self.id, self.blocks[0])]
        else:
            for engine, _ in self.ranks:
                engine.hint(self.id, [self.peer])

    def run(self) -> str:
        if not self.is_source:
            wanted = zip(self.ranks, self.blocks, strict=True)
            self.transfers = [engine.deliver(self.id, blocks) for (engine, _), blocks in wanted]
        outcomes = [transfer.wait() for transfer in self.transfers]
        if any(outcome.status != "success" for outcome in outcomes):
            raise SystemExit(f"a transfer failed: {outcomes}")
        return outcomes[0].transmissions[0].lane


class Nixl:
    def __init__(self, load: Load, caches: list[Any], is_source: bool, pipe: Connection) -> None:
        api = importlib.import_module("nixl._api")
        config = api.nixl_agent_config(enable_prog_thread=False)
        self.agent = api.nixl_agent(f"{os.getpid()}-{time.monotonic_ns()}", config)
        self.load, self.is_source = load, is_source
        self.agent.register_memory(caches)
        own = [cache.data_ptr() for cache in caches]
        pipe.send((self.agent.get_agent_metadata(), own))
        metadata, theirs = pipe.recv()
        self.peer, self.tp = self.agent.add_remote_agent(metadata), len(theirs)
        if is_source:
            # Both lists are in the order of target rank, plane and slot.
            run = HEADS // self.tp * HEAD_BYTES
            shares = [own[0] + rank * run for rank in range(self.tp)]
            self.local = self.describe("NIXL_INIT_AGENT", shares, run * self.tp, run)
            self.remote = self.describe(self.peer, theirs, run, run)

    def describe(self, owner: str, bases: list[int], stride: int, run: int) -> Any:
        pages = np.arange(2 * LAYERS * self.load.blocks) * stride
        starts = np.concatenate([base + pages for base in bases])
        listed = np.stack([starts, np.full_like(starts, run), np.zeros_like(starts)], axis=1)
        memory = "DRAM" if self.load.device == "cpu" else "VRAM"
        return self.agent.prep_xfer_dlist(owner, listed.astype(np.uint64), memory)

    def prepare(self, request: int) -> None:
        planes = np.arange(self.tp * 2 * LAYERS)[:, None] * self.load.blocks
        self.ours, self.theirs = (
            (planes + self.load.slots(request, is_source)).ravel().astype(np.int32)
            for is_source in (True, False)
        )

    def run(self) -> str:
        if not self.is_source:
            self.agent.send_notif(self.peer, b"request")
        while not self.agent.get_new_notifs():
            time.sleep(0)  # This lets the thread that multiplies have the interpreter.
        if self.is_source:
            lists = (self.local, self.ours, self.remote, self.theirs)
            handle = self.agent.make_prepped_xfer("WRITE", *lists, b"done")
            state = self.agent.transfer(handle)
            while state == "PROC":
                time.sleep(0)
                state = self.agent.check_xfer_state(handle)
            if state != "DONE":
                raise SystemExit(f"NIXL's transfer ended in {state}")
            self.agent.release_xfer_handle(handle)
        return ""


class Multiplier(threading.Thread):
    """Stands for the model."""

    def __init__(self, load: Load) -> None:
        super().__init__(daemon=True)
        self.load, self.count, self.stopping = load, 0, False
        self.start()

    def run(self) -> None:
        size, dtype = (256, torch.float32) if self.load.device == "cpu" else (8192, torch.bfloat16)
        matrix = torch.rand(size, size, dtype=dtype, device=self.load.device)
        while not self.stopping:
            # With several queued, the GPU does not wait while this thread lacks the interpreter.
            for _ in range(4):
                matrix @ matrix
            self.load.synchronize()
            self.count += 1

    def reading(self) -> tuple[int, float]:
        """The count and the time, just as the count changes."""
        count = self.count
        while self.count == count:
            time.sleep(0.0002)
        return self.count, time.perf_counter()

    def rate_since(self, start: tuple[int, float]) -> float:
        count, now = self.reading()
        return (count - start[0]) / (now - start[1])


ENGINES: dict[str, type[Kvferry] | type[Nixl]] = {"kvferry": Kvferry, "nixl": Nixl}


def serve(end: End, requests: range, pipe: Connection) -> None:
    for request in requests:
        end.prepare(request)
        pipe.recv()
        pipe.send("ready")
        end.run()


def fetch(end: End, requests: range, pipe: Connection, pace: float = 0) -> tuple[str, float]:
    lane, seconds = "", [pace]
    for request in requests:
        end.prepare(request)
        time.sleep(max(0, pace - seconds[-1]))
        pipe.send("next")
        pipe.recv()
        start = time.perf_counter()
        lane = end.run()
        seconds.append(time.perf_counter() - start)
    return lane, statistics.median(seconds[1 + WARM_UPS :])


ALONE, BUSY = range(WARM_UPS + ROUNDS), range(100, 100 + WARM_UPS + ROUNDS)


def source(engine: str, load: Load, pipe: Connection) -> None:
    for _ in SHAPES:
        cache = load.computed()
        load.synchronize()
        end = ENGINES[engine](load, [cache], True, pipe)
        serve(end, ALONE, pipe)
        multiplier = Multiplier(load)
        start = multiplier.reading()
        time.sleep(QUIET_SECONDS)
        quiet, start = multiplier.rate_since(start), multiplier.reading()
        serve(end, BUSY, pipe)
        pipe.send(1 - multiplier.rate_since(start) / quiet)
        multiplier.stopping = True
        multiplier.join()
        pipe.recv()


def target(engine: str, load: Load, pipe: Connection, report: Connection) -> None:
    for tp in SHAPES.values():
        caches = [load.empty(tp) for _ in range(tp)]
        load.synchronize()
        end = ENGINES[engine](load, caches, False, pipe)
        lane, alone = fetch(end, ALONE, pipe)
        _, busy = fetch(end, BUSY, pipe, PACE_SECONDS)
        slowdown: float = pipe.recv()
        sent, landed = (load.slots(BUSY[-1], is_source) for is_source in (True, False))
        if not torch.equal(torch.cat(caches, dim=3)[:, :, landed], load.computed()[:, :, sent]):
            raise SystemExit(f"{engine} delivered wrong bytes")
        report.send(Result(lane, alone, busy, slowdown))
        pipe.send("verified")


def measure(engine: str, load: Load) -> list[Result | None]:
    """A result for each shape, or None where the processes failed or ran out of time."""
    context, deadline = multiprocessing.get_context("spawn"), time.monotonic() + PAIR_SECONDS
    (ours, theirs), (results, report) = context.Pipe(), context.Pipe(duplex=False)
    processes = [
        context.Process(target=source, args=(engine, load, ours)),
        context.Process(target=target, args=(engine, load, theirs, report)),
    ]
    for process in processes:
        process.start()
    for end in (ours, theirs, report):
        end.close()
    found: list[Result | None] = []
    for _ in SHAPES:
        try:
            found.append(results.recv() if results.poll(deadline - time.monotonic()) else None)
        except EOFError:
            found.append(None)
    for process in processes:
        process.kill()
        process.join()
    return found


def cells(load: Load, result: Result | None) -> list[str]:
    if result is None:
        return ["-"] * 3
    rates = [load.blocks * BLOCK_BYTES / seconds / 1e9 for seconds in (result.alone, result.busy)]
    return [*(f"{rate:.1f}" for rate in rates), f"{result.slowdown:.0%}"]


def line(allocator: str, shape: str, lane: str, figures: list[str]) -> None:
    print(f"{allocator:12}{shape:21}{lane:8}" + "".join(it.rjust(9) for it in figures), flush=True)


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--mib", type=int, default=512, help="the size of a request")
    parser.add_argument("--device", choices=["cuda", "cpu"], default="cuda")
    args = parser.parse_args()
    if args.device == "cuda" and not torch.cuda.is_available():
        parser.error("PyTorch finds no GPU; install its CUDA build, or pass --device cpu")
    load = Load(args.device, max(1, math.ceil(args.mib * 2**20 / BLOCK_BYTES)))
    os.environ |= {"UCX_NET_DEVICES": "lo", "NIXL_LOG_LEVEL": "ERROR"}
    has_nixl, failed = importlib.util.find_spec("nixl") is not None, False
    if not has_nixl:
        print("NIXL is not installed, so its columns are empty: pip install nixl", file=sys.stderr)
    print(f"GB/s on {args.device}, and the multiplication's lost rate; a dash did not finish")
    line("", "", "", ["kvferry", "", "", "NIXL", "", "", "speed-up"])
    line("allocator", "request", "lane", [*["alone", "busy", "lost"] * 2, "alone"])
    for allocator, setting in list(ALLOCATORS.items())[: 1 if args.device == "cpu" else None]:
        os.environ["PYTORCH_CUDA_ALLOC_CONF"] = setting
        ours = measure("kvferry", load)
        theirs = measure("nixl", load) if has_nixl else [None for _ in SHAPES]
        for shape, own, peer in zip(SHAPES, ours, theirs, strict=True):
            ratio = f"{peer.alone / own.alone:.2f}x" if own and peer else "-"
            lane = own.lane if own else "FAILED"
            line(allocator, shape, lane, [*cells(load, own), *cells(load, peer), ratio])
        failed |= None in ours
    return int(failed)


if __name__ == "__main__":
    raise SystemExit(main())
