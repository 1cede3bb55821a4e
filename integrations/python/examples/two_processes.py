"""Moves NumPy arrays from one process to another, and from one memory order to another."""

import multiprocessing
from multiprocessing.connection import Connection

import kvferry
import numpy as np

MODEL = kvferry.Model("demo", 1, [kvferry.Component.attention([0], 4, 64, "float16")])


def computed() -> np.ndarray:
    """K and V, each as 8 slots of 16 tokens, 4 heads and 64 elements."""
    return np.random.default_rng(0).random((2, 8, 16, 4, 64)).astype(np.float16)


def prefill(pipe: Connection) -> None:
    with kvferry.Engine(MODEL) as engine:
        # Tensors are registered as (slots, heads, tokens, head_dim), whatever their memory order.
        k, v = computed().swapaxes(2, 3)
        pool = engine.register({("attention", 0, "k"): k, ("attention", 0, "v"): v})
        offer = engine.offer("request-1", kvferry.Blocks(pool, ["a", "b"], [5, 2]))
        pipe.send(engine.address)
        offer.wait()


def decode(address: str) -> None:
    with kvferry.Engine(MODEL) as engine:
        cache = np.zeros((2, 2, 4, 16, 64), np.float16)
        pool = engine.register({("attention", 0, "k"): cache[0], ("attention", 0, "v"): cache[1]})
        engine.hint("request-1", [address])
        outcome = engine.deliver("request-1", kvferry.Blocks(pool, ["a", "b"], [0, 1])).wait()
        np.testing.assert_array_equal(cache, computed()[:, [5, 2]].swapaxes(2, 3))
        print(f"{outcome.status}: {outcome.usable_tokens} tokens, {outcome.bytes} bytes, verified")


if __name__ == "__main__":
    ours, theirs = multiprocessing.Pipe()
    multiprocessing.get_context("spawn").Process(target=prefill, args=(theirs,)).start()
    theirs.close()
    decode(ours.recv())
