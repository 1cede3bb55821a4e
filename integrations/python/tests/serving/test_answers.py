"""A real language model, with no setting of the connector's but its roles."""

import os
import uuid
from concurrent.futures import ThreadPoolExecutor

import grpc
import pytest
from opentelemetry.proto.collector.trace.v1 import trace_service_pb2_grpc as otlp
from opentelemetry.proto.collector.trace.v1.trace_service_pb2 import ExportTraceServiceResponse
from pair import answer, forget, probe, prompt, request, serve
from servers import until
from tokenizers import Tokenizer

TEXT = "The ferry left the harbour at {} in the morning, with {} crates of {} on board. "
CARGO = ["apples", "salt", "wool", "copper", "tea", "rope", "glass"]


def story(tokens, seed=0):
    text = "".join(TEXT.format(n % 12, n * 7, CARGO[n % 7]) for n in range(seed, seed + 60))
    tokenizer = Tokenizer.from_file(f"{os.environ['SMOLLM2']}/tokenizer.json")
    return tokenizer.encode(f"{seed}. {text}").ids[:tokens]


class Collector(otlp.TraceServiceServicer):
    def __init__(self):
        self.spans = []

    def Export(self, request, _):
        for resource in request.resource_spans:
            self.spans += [span for scope in resource.scope_spans for span in scope.spans]
        return ExportTraceServiceResponse()


@pytest.fixture(scope="module")
def collector():
    server, collector = grpc.server(ThreadPoolExecutor()), Collector()
    otlp.add_TraceServiceServicer_to_server(collector, server)
    collector.port = server.add_insecure_port("127.0.0.1:0")
    server.start()
    yield collector
    server.stop(0)


@pytest.fixture(scope="module")
def pair(collector):
    flag = f"--otlp-traces-endpoint 127.0.0.1:{collector.port}"
    with serve(os.environ["SMOLLM2"], flag, flag) as pair:
        yield pair


@pytest.mark.parametrize(
    ("tokens", "hit"),
    [
        (1, 0),
        (32, 0),
        (100, 64),
        pytest.param(64, 32, marks=pytest.mark.long),
        (1003, 0),
        pytest.param(1003, 512, marks=pytest.mark.long),
    ],
)
def test_the_text_is_the_same_as_alone(pair, tokens, hit):
    pair.check(story(tokens), hit=hit)


def test_32_requests_at_once(pair):
    prompts = [story(20 + seed, seed) for seed in range(32)]
    total = sum(map(len, prompts))
    with ThreadPoolExecutor(32) as threads:

        def own(prompt):
            return answer(pair.decode, prompt, cache_salt=uuid.uuid4().hex)

        def loading(prompt, fields):
            return answer(pair.decode, prompt, kv_transfer_params=fields)

        with pair.counting(total, local_compute=total):
            expected = list(threads.map(own, prompts))
        with pair.counting(total, external_kv_transfer=total):
            assert list(threads.map(lambda it: answer(pair.front, it), prompts)) == expected
        forget(pair.decode)
        offers = list(threads.map(pair.offer, prompts))
        probe(pair.prefill, "zero_cache")
        with pair.counting(total, external_kv_transfer=total):
            controls = list(threads.map(loading, prompts, offers))
    assert all(control != text for control, text in zip(controls, expected, strict=True))
    forget(pair.prefill, pair.decode)


def test_statistics_and_the_trace_context_are_passed_on(pair, collector):
    tokens, trace = prompt(40), uuid.uuid4().hex
    before = pair.decode.metric("vllm:kvferry_bytes_total", direction="load")
    body = request(tokens, kv_transfer_params=pair.offer(tokens))
    headers = {"traceparent": f"00-{trace}-00f067aa0ba902b7-01"}
    with pair.counting(40, external_kv_transfer=40):
        pair.decode.http.post("/v1/completions", json=body, headers=headers).raise_for_status()
    # A token has K and V for 30 layers and 3 heads, each of 64 floats.
    loaded = pair.decode.metric("vllm:kvferry_bytes_total", direction="load") - before
    assert loaded == 40 * 2 * 30 * 3 * 64 * 4
    until(lambda: "KV Transfer metrics: loads (success)=" in pair.decode.log(), "decode's log")
    until(lambda: "KV Transfer metrics: sends (success)=" in pair.prefill.log(), "prefill's log")

    def names():
        return {span.name for span in collector.spans if span.trace_id.hex() == trace}

    until(lambda: {"kvferry.deliver", "kvferry.serve"} <= names(), "both servers' spans")
    forget(pair.prefill, pair.decode)


def test_by_default_a_failed_load_ends_its_request_with_an_error(pair):
    with pytest.raises(RuntimeError, match="gave 500"):
        answer(pair.decode, prompt(40), kv_transfer_params=pair.offer(prompt(40)))
    forget(pair.prefill, pair.decode)


def test_a_chat_gives_the_same_text(pair):
    body = request(None, messages=[{"role": "user", "content": "Name three rivers."}])
    del body["prompt"]
    loads = pair.decode.metric("vllm:kvferry_transfers_total", result="success")
    routed = pair.front.post("/v1/chat/completions", body)
    own = pair.decode.post("/v1/chat/completions", {**body, "cache_salt": "own"})
    assert routed["choices"][0]["message"]["content"] == own["choices"][0]["message"]["content"]
    assert pair.decode.metric("vllm:kvferry_transfers_total", result="success") == loads + 1
