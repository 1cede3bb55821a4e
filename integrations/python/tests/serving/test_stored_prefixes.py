"""Servers with a store: alone, restarted, beside each other, and disaggregated."""

import contextlib
import json
import re
import signal
import uuid
from concurrent.futures import ThreadPoolExecutor
from types import SimpleNamespace

import msgspec
import pytest
import zmq
from huggingface_hub import ResolvedRevision
from kvferry.vllm.store_keys import StoreKeys
from pair import TOKENS, answer, forget, probe, prompt, serve, server
from servers import until
from vllm.distributed.kv_events import AllBlocksCleared, BlockRemoved, BlockStored, KVEventBatch

SHORT_STEPS = "--max-num-batched-tokens 64 --max-num-seqs 32"
TRANSFERS = "vllm:kvferry_transfers_total"


def stocked(model, flags="", **store):
    variables = {"VLLM_WORKER_SHUTDOWN_TIMEOUT_SECONDS": "60"}
    store = {"host_bytes": "256MiB", **store}
    return server(model, "kv_both", flags, variables=variables, policy="recompute", store=store)


def check(it, tokens, expected, loaded, **fields):
    """The answer is `expected`, and `loaded` of the prompt's tokens did not have to be computed."""
    before, target = (
        it.metric(TOKENS, source="external_kv_transfer"),
        it.metric(TOKENS) + len(tokens),
    )
    text = answer(it, tokens, **fields)
    until(lambda: it.metric(TOKENS) >= target, "the server to count the tokens")
    assert it.metric(TOKENS, source="external_kv_transfer") - before == loaded
    assert expected in (None, text)
    return text


def wipe(it):
    """Leaves the store as the only place that has any block."""
    forget(it)
    probe(it, "zero_cache")


@contextlib.contextmanager
def logged(it):
    with it:
        try:
            yield it
        finally:
            print(*(line for line in it.log().splitlines() if "INFO" not in line), sep="\n")


class Subscriber:
    """What a router would know of a server's blocks, from vLLM's KV events."""

    def __init__(self, folder):
        self.endpoint = f"ipc://{folder}/events"
        self.socket = zmq.Context.instance().socket(zmq.SUB)
        self.socket.subscribe(b"")
        self.socket.connect(self.endpoint)
        self.held = {}
        self.replay_endpoint = f"ipc://{folder}/replay"

    def flags(self):
        config = {"enable_kv_cache_events": True, "publisher": "zmq", "endpoint": self.endpoint}
        config["replay_endpoint"] = self.replay_endpoint
        return "--kv-events-config " + json.dumps(config, separators=(",", ":"))

    def of(self, medium):
        while self.socket.poll(0):
            self.apply(self.socket.recv_multipart()[-1])
        return {block_hash: it for (tier, block_hash), it in self.held.items() if tier == medium}

    def replayed(self, medium):
        """A server's first events go out before its subscribers have connected again."""
        self.of(medium)
        with zmq.Context.instance().socket(zmq.DEALER) as socket:
            socket.connect(self.replay_endpoint)
            socket.send_multipart([b"", bytes(8)])
            while payload := socket.recv_multipart()[-1]:
                self.apply(payload)
        return self.of(medium)

    def apply(self, payload):
        for event in msgspec.msgpack.decode(payload, type=KVEventBatch).events:
            if isinstance(event, BlockStored):
                self.held |= {(event.medium, it): event for it in event.block_hashes}
            elif isinstance(event, BlockRemoved):
                for it in event.block_hashes:
                    self.held.pop((event.medium, it), None)
            elif isinstance(event, AllBlocksCleared):
                self.held.clear()


def test_keys_differ_with_whatever_changes_the_values():
    def key(commit="a", rope=1, load_format="auto", draft=None, weights=None, path="org/model"):
        text = SimpleNamespace(to_dict=lambda: {"rope_theta": rope, "_name_or_path": path})
        revision = ResolvedRevision(commit, "main")
        config = SimpleNamespace(
            model_config=SimpleNamespace(
                model=path, revision=revision, hf_text_config=text, dtype=0
            ),
            load_config=SimpleNamespace(load_format=load_format),
            speculative_config=draft and SimpleNamespace(model=draft),
            parallel_config=SimpleNamespace(decode_context_parallel_size=1),
            num_reprefillable_tokens=0,
            num_hash_lookahead_tokens=0,
        )
        keys = StoreKeys(config, SimpleNamespace(hash_block_size=4, kv_cache_groups=[]), weights, 4)
        return keys.of(SimpleNamespace(block_hashes=[b"hash"]), range(4))[0]

    others = [key(commit="b"), key(rope=2), key(load_format="dummy"), key(draft="d"), key(path="p")]
    assert len({key(), *others}) == 6
    assert key(weights="w") == key(weights="w", path="elsewhere") != key(weights="w", rope=2)


def test_a_prefix_comes_from_the_host_from_a_peer_and_after_a_restart(
    tiny, tmp_path, directory_url
):
    directory, events = (
        {"url": directory_url, "timeout": 30, "holder_timeout": 30, "lease": 600},
        Subscriber(tmp_path),
    )
    disk = {"disk_path": str(tmp_path / "disk"), "disk_bytes": "64MiB", "write_behind": 0}
    with (
        logged(stocked(tiny / "llama", events.flags(), directory=directory, **disk)) as first,
        logged(stocked(tiny / "llama", directory=directory)) as second,
    ):
        tokens = prompt(1003)
        expected = check(first.wait(), tokens, None, 0)
        until(lambda: len(events.of("CPU")) == 31, "the store's events")
        assert events.of("CPU").keys() == events.of("GPU").keys()
        stored = list(events.of("CPU").values())
        assert [token for it in stored for token in it.token_ids] == tokens[:992]
        assert [it.parent_block_hash for it in stored[1:]] == list(events.of("CPU"))[:-1]
        wipe(first)
        until(lambda: not events.of("GPU") and len(events.of("CPU")) == 31, "the events again")
        check(first, tokens, expected, 992)
        check(first, tokens, expected, 0, cache_salt=uuid.uuid4().hex)

        # Four requests at once share one load.
        before = second.wait().metric(TOKENS, source="external_kv_transfer")
        with ThreadPoolExecutor(4) as threads:
            assert list(threads.map(lambda _: answer(second, tokens), range(4))) == [expected] * 4
        until(lambda: second.metric(TOKENS) == 4 * len(tokens), "the server to count the tokens")
        assert second.metric(TOKENS, source="external_kv_transfer") - before == 992

        # A holder that has died is still listed, and costs only the hit.
        other = prompt(200)
        its_answer = check(second, other, None, 0)
        until(lambda: second.metric(TRANSFERS, direction="save") >= 5, "the saves")
        second.kill()
        assert answer(first, other) == its_answer
        until(lambda: first.metric(TRANSFERS, direction="restore", result="not_found"), "the miss")

        until(lambda: len(events.of("CPU")) == 31 + 31 + 6, "the last save")
        saved = events.of("CPU").keys()
        first.process.send_signal(signal.SIGTERM)
        first.process.wait()
        first.start()
        first.wait()
        until(lambda: events.replayed("STORAGE").keys() == saved, "the disk to be announced")
        assert not events.of("CPU")
        check(first, tokens, expected, 992)

        wipe(first)
        assert first.post("/reset_prefix_cache?reset_external=true", None) == {"success": True}
        until(lambda: not events.of("CPU") and not events.of("STORAGE"), "the store to be cleared")
        assert not any(probe(first, "stored_blocks"))
        assert answer(first, tokens) == expected


@pytest.mark.parametrize(
    ("model", "flags"),
    [
        ("gemma3", ""),
        pytest.param("granite", SHORT_STEPS, marks=pytest.mark.long),
        pytest.param("gemma3", "--pipeline-parallel-size 2", marks=pytest.mark.long),
        pytest.param("llama", "--tensor-parallel-size 2", marks=pytest.mark.long),
    ],
)
def test_windows_state_and_shards_are_restored(tiny, model, flags):
    with logged(stocked(tiny / model, flags)) as it:
        it.wait()
        for length in (515, 1003):
            tokens = prompt(length)
            expected = check(it, tokens, None, 0)
            wipe(it)
            size = int(re.search(r'[{,]block_size="(\d+)"', it.http.get("/metrics").text)[1])
            check(it, tokens, expected, (length - 1) // size * size)
            longer = tokens + prompt(100)
            expected = check(it, longer, None, 0, cache_salt=uuid.uuid4().hex)
            wipe(it)
            check(it, longer, expected, (length - 1) // size * size)


@pytest.mark.long
def test_prefill_loads_from_its_store_and_decode_saves_its_answer(tiny):
    with serve(tiny / "llama", policy="recompute", store={"host_bytes": "256MiB"}) as pair:
        tokens = prompt(500)
        expected = pair.alone(tokens)
        assert answer(pair.front, tokens) == expected
        for it in (pair.prefill, pair.decode):
            wipe(it)
        assert answer(pair.front, tokens) == expected
        until(lambda: pair.prefill.metric(TOKENS, source="external_kv_transfer") == 480, "the load")

        fields = {"return_token_ids": True, "max_tokens": 60}
        body = {"model": "model", "temperature": 0, "ignore_eos": True, "prompt": tokens, **fields}
        turn = tokens + pair.front.post("/v1/completions", body)["choices"][0]["token_ids"]
        expected = pair.alone(turn)
        wipe(pair.decode)
        check(pair.decode, turn, expected, 544)


@pytest.mark.long
def test_a_store_is_refused_where_a_miss_would_fail_a_request(tiny):
    with server(tiny / "llama", "kv_both", store={"host_bytes": "1GiB"}) as it:
        with pytest.raises(RuntimeError):
            it.wait()
        assert '"kv_load_failure_policy": "recompute"' in it.log()
