"""Servers that die, clients that leave or lie, and requests that wait or are preempted."""

import contextlib
import json
import signal
import socket
from concurrent.futures import ThreadPoolExecutor

import pytest
from pair import answer, forget, is_free, probe, prompt, request, serve
from servers import until

LEASE = 3
LAYERS = 4
CHUNKS = "--max-num-batched-tokens 128"
TRANSFERS = "vllm:kvferry_transfers_total"


@pytest.fixture(scope="module")
def servers(tiny):
    options = {
        "policy": "recompute",
        "kv_lease_duration": LEASE,
        "variables": {"WITHOUT_NIXL": "1"},
    }
    with serve(tiny / "llama", CHUNKS, "--max-num-seqs 1", **options) as pair:
        yield pair


@pytest.fixture
def pair(servers):
    """After each test both servers are up, have every block free, and still work together."""
    yield servers
    forget(servers.prefill, servers.decode)
    tokens = prompt(70)
    expected = servers.alone(tokens)
    until(lambda: servers.front.http.get("/readiness").is_success, "the router")
    with servers.counting(70, external_kv_transfer=70):
        assert answer(servers.front, tokens) == expected


@pytest.fixture
def threads():
    threads = ThreadPoolExecutor()
    yield threads
    threads.shutdown(wait=False)


@contextlib.contextmanager
def client(server, body):
    """Sends a request, and disconnects when the block ends."""
    text = json.dumps(body)
    head = f"POST /v1/completions HTTP/1.1\r\nHost: test\r\nContent-Length: {len(text)}\r\n"
    with socket.create_connection(("127.0.0.1", server.http.base_url.port)) as connection:
        connection.sendall(f"{head}Content-Type: application/json\r\n\r\n{text}".encode())
        yield connection


@contextlib.contextmanager
def counted(server, direction, result):
    """Waits for one more transfer with that result."""

    def count():
        return server.metric(TRANSFERS, direction=direction, result=result)

    before = count()
    yield
    until(lambda: count() == before + 1, f"a {direction} to end as {result}")


def stream_until_held(pair, threads, gate, tokens, ask):
    """Holds prefill up after two layers of its third chunk, and waits until decode has those."""
    fields = pair.streamed()
    forget(pair.prefill, pair.decode)
    probe(pair.decode, "zero_cache")
    probe(pair.prefill, "hold", 2 * LAYERS + 2, gate)
    asked = ask(fields)
    until(lambda: probe(pair.decode, "slots_in_use") == [1], "decode to ask")
    prefilled = threads.submit(pair.offer, tokens, transfer_id=fields["transfer_id"])

    def written():
        return [len(layer) for layer in probe(pair.decode, "written_blocks")[0]]

    until(lambda: gate.exists() and written() == [12, 12, 8, 8], "the layers so far")
    return asked, prefilled


def asking(pair, threads, tokens):
    return lambda fields: threads.submit(answer, pair.decode, tokens, kv_transfer_params=fields)


def test_layers_are_sent_as_they_are_computed(pair, threads, tmp_path):
    tokens, gate = prompt(500), tmp_path / "gate"
    expected = pair.alone(tokens)
    text, prefilled = stream_until_held(pair, threads, gate, tokens, asking(pair, threads, tokens))
    with pair.counting(500, external_kv_transfer=500), counted(pair.decode, "load", "success"):
        gate.unlink()
        assert text.result() == expected
    prefilled.result()


def test_after_prefill_is_killed_decode_computes_only_the_rest(pair, threads, tmp_path):
    tokens, waiting = prompt(500), prompt(90)
    expected = [pair.alone(tokens), pair.alone(waiting)]
    stale = pair.offer(waiting)
    ask = asking(pair, threads, tokens)
    text, _ = stream_until_held(pair, threads, tmp_path / "gate", tokens, ask)
    with counted(pair.decode, "load", "peer_lost"):
        pair.prefill.kill()
        assert text.result() == expected[0]
    assert f"1 request(s) rescheduled ({500 - 256} tokens affected)" in pair.decode.log()
    with counted(pair.decode, "load", "peer_lost"):
        assert answer(pair.decode, waiting, kv_transfer_params=stale) == expected[1]
    pair.prefill.start()
    pair.prefill.wait()


def test_after_decode_is_killed_prefill_frees_its_blocks(pair, threads, tmp_path):
    tokens, gate = prompt(500), tmp_path / "gate"
    _, prefilled = stream_until_held(pair, threads, gate, tokens, asking(pair, threads, tokens))
    pair.decode.kill()
    pair.decode.start()
    gate.unlink()
    prefilled.result()
    until(lambda: is_free(pair.prefill), "prefill's blocks")
    pair.decode.wait()


def test_a_client_that_leaves_during_prefill_ends_decodes_load(pair, threads):
    tokens, fields = prompt(1500), pair.streamed()
    expected = pair.alone(tokens)
    params = {"do_remote_decode": True, "transfer_id": fields["transfer_id"]}
    probe(pair.prefill, "slow_down", 0.1)
    with counted(pair.decode, "load", "aborted"):
        text = asking(pair, threads, tokens)(fields)
        with client(pair.prefill, request(tokens, max_tokens=1, kv_transfer_params=params)):
            until(lambda: probe(pair.prefill, "slots_in_use")[0], "the stream")
        assert text.result() == expected
    probe(pair.prefill, "slow_down", 0)


def test_a_client_that_never_comes_to_decode_costs_one_lease(pair):
    tokens = prompt(90)
    expected = pair.alone(tokens)
    with counted(pair.prefill, "send", "deadline"):
        fields = pair.offer(tokens)
    with counted(pair.decode, "load", "aborted"):
        assert answer(pair.decode, tokens, kv_transfer_params=fields) == expected


@contextlib.contextmanager
def decode_is_busy(pair):
    probe(pair.decode, "slow_down", 0.005)
    with client(pair.decode, request(prompt(5), max_tokens=2000)):
        until(lambda: pair.decode.metric("vllm:num_requests_running"), "the long request")
        yield
    probe(pair.decode, "slow_down", 0)


def test_a_client_that_leaves_decodes_queue_frees_prefill_at_once(pair):
    tokens = prompt(90)
    with decode_is_busy(pair), counted(pair.prefill, "send", "aborted"):
        body = request(tokens, kv_transfer_params=pair.offer(tokens))
        with client(pair.decode, body):
            until(lambda: pair.decode.metric("vllm:num_requests_waiting"), "the queue")


def test_a_request_that_queues_for_longer_than_the_lease_is_loaded(pair, threads):
    tokens = prompt(90)
    expected = pair.alone(tokens)
    with counted(pair.prefill, "send", "success"):
        with decode_is_busy(pair):
            text = threads.submit(answer, pair.front, tokens)
            until(lambda: pair.decode.metric("vllm:num_requests_waiting"), "the queue")
            # An offer that was made later, and is not renewed, shows that a lease has passed.
            with counted(pair.prefill, "send", "deadline"):
                pair.offer(prompt(5))
        assert text.result() == expected


def test_a_client_that_leaves_during_the_load_ends_it_at_both_ends(pair, threads, tmp_path):
    tokens, gate = prompt(500), tmp_path / "gate"
    with counted(pair.prefill, "send", "aborted"):
        with counted(pair.decode, "load", "aborted"), contextlib.ExitStack() as connected:

            def ask(fields):
                body = request(tokens, kv_transfer_params=fields)
                connected.enter_context(client(pair.decode, body))

            _, prefilled = stream_until_held(pair, threads, gate, tokens, ask)
        gate.unlink()
        prefilled.result()


def test_a_client_that_leaves_while_it_is_answered(pair):
    body = request(prompt(90), max_tokens=1900, stream=True)
    with counted(pair.prefill, "send", "success"), client(pair.front, body) as connection:
        assert any(b"data:" in line for line in connection.makefile("rb"))


def test_a_stream_that_is_preempted_gives_no_wrong_text(pair, threads):
    tokens, fields = prompt(1500), pair.streamed()
    expected = pair.alone(tokens)
    probe(pair.prefill, "slow_down", 0.1)
    with counted(pair.decode, "load", "cancelled"):
        text = asking(pair, threads, tokens)(fields)
        prefilled = threads.submit(pair.offer, tokens, transfer_id=fields["transfer_id"])
        until(lambda: probe(pair.prefill, "slots_in_use")[0] > 8, "the stream")
        # This preempts every request. It then fails, since the stream still has their blocks.
        pair.prefill.http.post("/reset_prefix_cache?reset_running_requests=true")
        assert text.result() == expected
    probe(pair.prefill, "slow_down", 0)
    prefilled.result()


def test_fields_for_another_prompt_load_nothing(pair):
    tokens = prompt(90)
    expected, fields = pair.alone(tokens), pair.offer(tokens[:-1] + [7])
    with counted(pair.decode, "load", "not_found"):
        assert answer(pair.decode, tokens, kv_transfer_params=fields) == expected


def test_a_request_id_of_any_length_is_served(pair):
    tokens = prompt(90)
    expected = pair.alone(tokens)
    params = {"do_remote_decode": True}
    body = request(tokens, max_tokens=1, request_id="é" * 5000, kv_transfer_params=params)
    fields = pair.prefill.post("/v1/completions", body)["kv_transfer_params"]
    with counted(pair.decode, "load", "success"):
        assert answer(pair.decode, tokens, kv_transfer_params=fields) == expected


def test_several_samples_share_one_offer(pair):
    tokens = prompt(90)
    body = request(tokens, n=3, temperature=1, top_k=1, kv_transfer_params=pair.offer(tokens))
    with counted(pair.decode, "load", "success"):
        choices = pair.decode.post("/v1/completions", body)["choices"]
    assert [choice["text"] for choice in choices] == [pair.alone(tokens)] * 3


def test_unusable_fields_are_not_acted_on(pair):
    tokens = prompt(40)
    expected = pair.alone(tokens)
    good = pair.streamed()
    loads = pair.decode.metric(TRANSFERS)
    spoilt = [
        {"kvferry_sources": None},
        {"kvferry_sources": []},
        {"kvferry_sources": "127.0.0.1:1"},
        {"kvferry_sources": ["localhost:1"]},
        {"kvferry_sources": ["1.2.3:1"]},
        {"kvferry_sources": ["127.0.0.1:1"] * 2000},
        {"kvferry_block_tokens": 0},
        {"kvferry_block_tokens": "32"},
        {"transfer_id": None},
        {"transfer_id": ["a"]},
        {"transfer_id": "x" * 5000},
    ]
    for fields in spoilt:
        assert answer(pair.decode, tokens, kv_transfer_params={**good, **fields}) == expected
    assert pair.decode.log().count("is computed here") == len(spoilt)
    assert pair.decode.metric(TRANSFERS) == loads
    for fields in ({"kvferry_sources": ["127.0.0.1:99999"]}, {"kvferry_block_tokens": 7}):
        forget(pair.decode)
        fields = {**pair.offer(tokens), **fields}
        assert answer(pair.decode, tokens, kv_transfer_params=fields) == expected


@pytest.mark.long
def test_blocks_that_a_stopped_prefill_may_write_to_are_not_reused(tiny, threads, tmp_path):
    options = {"policy": "recompute", "lane": "put", "load_timeout": 10}
    with serve(tiny / "llama", CHUNKS, **options) as pair:
        tokens, gate = prompt(500), tmp_path / "gate"
        expected = pair.alone(tokens)
        text, _ = stream_until_held(pair, threads, gate, tokens, asking(pair, threads, tokens))
        pair.prefill.signal(signal.SIGSTOP)
        assert text.result() == expected
        until(lambda: not pair.decode.metric("vllm:num_requests_running"), "the request's end")
        assert pair.decode.metric("vllm:kv_cache_usage_perc") > 0
        assert probe(pair.decode, "slots_in_use") == [8]
        pair.prefill.signal(signal.SIGCONT)
        gate.unlink()
        until(lambda: probe(pair.decode, "slots_in_use") == [0], "the quarantine to be lifted")
        # An idle server learns of that with its next request.
        pair.alone(prompt(5))
        forget(pair.prefill, pair.decode)


@pytest.mark.long
def test_a_hybrid_model_whose_load_fails_is_recomputed_whole(tiny):
    flag, options = "--no-enable-prefix-caching", {"allowed_hosts": ["127.0.0.1"]}
    with serve(tiny / "granite", flag, flag, policy="recompute", **options) as pair:
        tokens = prompt(300)
        expected, fields = pair.alone(tokens), pair.offer(tokens)
        barred = {**fields, "kvferry_sources": ["127.0.0.2:1"]}
        assert answer(pair.decode, tokens, kv_transfer_params=barred) == expected
        assert "decode may not dial 127.0.0.2" in pair.decode.log()
        forget(pair.decode)
        pair.prefill.kill()
        with counted(pair.decode, "load", "peer_lost"):
            assert answer(pair.decode, tokens, kv_transfer_params=fields) == expected
        forget(pair.decode)
