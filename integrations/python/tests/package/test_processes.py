"""Signals, threads, forks and exits, each in an interpreter of its own."""

import os
import re
import subprocess
import sys
import textwrap
from pathlib import Path

import pytest

HERE = Path(__file__).parent
PRELUDE = """
import os, signal, sys, threading
import kvferry
from rank import MODEL, Rank
rank = Rank(seed=1, timeout=600)
offer = rank.engine.offer("r", rank.blocks("a", [0]))
"""


def run(program, **variables):
    command = [sys.executable, "-W", "ignore", "-c", PRELUDE + textwrap.dedent(program)]
    environment = {**os.environ, **variables}
    ended = subprocess.run(
        command, cwd=HERE, env=environment, capture_output=True, text=True, timeout=120
    )
    assert ended.returncode == 0, ended.stderr
    return ended


@pytest.mark.parametrize(
    "wait", ["offer.wait()", "offer.release().wait()", "many.wait()", "rank.engine.shutdown(600)"]
)
def test_a_wait_releases_the_gil_and_answers_ctrl_c(wait):
    # With so long an interval, the other thread runs only once this one gives the GIL up.
    program = f"""
        # A shell ignores SIGINT in its background jobs, and Python then sets no handler.
        signal.signal(signal.SIGINT, signal.default_int_handler)
        many, waiting = kvferry.TransferSet(), threading.Event()
        many.add(0, offer)
        interrupt = lambda: waiting.wait() and os.kill(os.getpid(), signal.SIGINT)
        threading.Thread(target=interrupt).start()
        sys.setswitchinterval(1000)
        try:
            waiting.set()
            {wait}
        except KeyboardInterrupt:
            print("interrupted", offer.done())
        offer.cancel()
    """
    assert run(program).stdout == "interrupted False\n"


def test_a_forked_child_gets_an_error_and_leaves_the_parent_working():
    program = """
        if os.fork() == 0:
            calls = [offer.wait, offer.cancel, rank.engine.stats, rank.engine.shutdown]
            for call in [*calls, lambda: rank.blocks("a", [0]), lambda: kvferry.Engine(MODEL)]:
                try:
                    call()
                except kvferry.ForkError as error:
                    print("spawn" in str(error), end=" ")
            del offer, rank, calls
            sys.exit()
        target = Rank()
        print(os.wait()[1], target.ask(rank, "r", "a", [0]).wait().status)
    """
    assert run(program).stdout == "True " * 6 + "0 success\n"


def test_the_manuals_example_runs():
    manual = (HERE / "../../../../docs/python.md").read_text()
    [example] = re.findall(r"```python\n(.*?)```", manual, re.DOTALL)
    assert run(f"{example}\nprint(outcome.usable_tokens)").stdout == "32\n"


def test_an_exit_with_transfers_running_is_clean():
    program = """
        target = Rank()
        pending = target.ask(rank, "never offered", "a", [0])
        threading.Thread(target=pending.wait, daemon=True).start()
    """
    for _ in range(5):
        assert run(program).stderr == ""


def test_warnings_reach_pythons_logging():
    program = """
        import logging, socket
        logged = threading.Event()
        logging.getLogger("kvferry").addFilter(lambda it: print(it.levelname) or logged.set())
        host, port = rank.engine.address.split(":")
        socket.create_connection((host, port)).sendall(b"this is not a handshake")
        assert logged.wait(60)
    """
    assert run(program).stdout == "WARNING\n"


def test_tensors_on_a_gpu_move_after_their_event(tmp_path):
    """The driver is the stand-in, and the event has the two attributes of PyTorch's."""
    subprocess.run([HERE / "../../../../tests/cuda/build", tmp_path], check=True)
    program = """
        import ctypes, types
        from rank import PLANES
        cuda, handle = ctypes.CDLL("libcuda.so.1"), ctypes.c_void_p
        owner, target = kvferry.Engine(MODEL), Rank()
        memory = owner.allocate(2, 4, device=0)
        pool = target.engine.register({name: memory.tensor(*name) for name in PLANES})

        context, stream, event = handle(), handle(), handle()
        assert not cuda.cuDevicePrimaryCtxRetain(ctypes.byref(context), 0)
        assert not cuda.cuCtxPushCurrent_v2(context)
        assert not cuda.cuStreamCreate(ctypes.byref(stream), 1)
        assert not cuda.cuEventCreate(ctypes.byref(event), 2)
        resume = threading.Event()
        compute = ctypes.CFUNCTYPE(None, handle)(lambda _: resume.wait() and None)
        assert not cuda.cuLaunchHostFunc(stream, compute, None)
        assert not cuda.cuEventRecord(event, stream)
        after = types.SimpleNamespace(cuda_event=event.value, device=types.SimpleNamespace(index=0))
        target.engine.hint("r", [rank.engine.address])
        delivery = target.engine.deliver("r", kvferry.Blocks(pool, ["a"], [1], after=after))
        try:
            delivery.wait(0.3)
        except TimeoutError:
            print("waits", end=" ")
        resume.set()
        print(pool.device, delivery.wait().status, end=" ")

        back = target.engine.offer("back", kvferry.Blocks(pool, ["a"], [1]))
        rank.ask(target, "back", "a", [7]).wait()
        print((rank.cache[:, 7] == rank.cache[:, 0]).all())
    """
    assert run(program, LD_LIBRARY_PATH=str(tmp_path)).stdout == "waits 0 success True\n"
