"""A prefill server and a decode server, and the checks that most tests make on them."""

import contextlib
import random
import uuid
from pathlib import Path

from servers import KVFERRY, router, until, vllm

TOKENS = "vllm:prompt_tokens_by_source_total"

BYTES = "vllm:kvferry_bytes_total"


def prompt(tokens):
    """Token ids that no other prompt starts with."""
    return random.Random(f"{tokens} {next(_PROMPTS)}").choices(range(100, 40_000), k=tokens)


_PROMPTS = iter(range(1 << 30))


def request(prompt, **fields):
    greedy = {"model": "model", "temperature": 0, "max_tokens": 8, "ignore_eos": True}
    return {**greedy, "prompt": prompt, **fields}


def answer(server, prompt, **fields):
    return server.post("/v1/completions", request(prompt, **fields))["choices"][0]["text"]


def probe(server, method, *arguments):
    body = {"method": method, "args": [str(argument) for argument in arguments]}
    # vLLM gives numbers as text.
    results = server.post("/collective_rpc", body)["results"]
    return [int(result) if isinstance(result, str) else result for result in results]


def is_free(server):
    return server.metric("vllm:kv_cache_usage_perc") == 0 and not any(probe(server, "slots_in_use"))


def forget(*servers):
    """Waits until every block is free, and empties the prefix caches."""
    for server in servers:
        until(lambda server=server: is_free(server), "every block to be free")
        assert server.post("/reset_prefix_cache", None) == {"success": True}


class Pair:
    def __init__(self, prefill, decode, front):
        self.prefill, self.decode, self.front = prefill, decode, front

    def alone(self, prompt):
        """Decode's own answer, which no cache can serve."""
        with self.counting(len(prompt), local_compute=len(prompt)):
            return answer(self.decode, prompt, cache_salt=uuid.uuid4().hex)

    def offer(self, prompt, **params):
        """Does the router's first half, and returns the fields for decode."""
        params = {"do_remote_decode": True, **params}
        body = request(prompt, max_tokens=1, kv_transfer_params=params)
        return self.prefill.post("/v1/completions", body)["kv_transfer_params"]

    def streamed(self):
        """Returns fields with which decode can ask before prefill has started."""
        sample = prompt(2)
        fields = self.offer(sample)
        with self.counting(2):
            answer(self.decode, sample, kv_transfer_params=fields)
        constant = {name: fields[name] for name in ("kvferry_sources", "kvferry_block_tokens")}
        return {**constant, "do_remote_prefill": True, "transfer_id": uuid.uuid4().hex}

    @contextlib.contextmanager
    def counting(self, total, **expected):
        """Checks where decode got the next `total` prompt tokens from. Metrics trail replies."""
        before = {source: self.decode.metric(TOKENS, source=source) for source in expected}
        target = self.decode.metric(TOKENS) + total
        yield
        until(lambda: self.decode.metric(TOKENS) >= target, "decode to count the tokens")
        counted = {it: self.decode.metric(TOKENS, source=it) - before[it] for it in expected}
        assert counted == expected

    def check(self, prompt, *, hit=0, left_out=0):
        """The routed answer is decode's own, is made of loaded tokens, and depends on their bytes.

        Decode first caches `hit` tokens. Prefill leaves the last `left_out` to decode.
        """
        expected, loaded = self.alone(prompt), len(prompt) - hit - left_out
        for is_control in (False, True):
            forget(self.decode)
            if hit:
                with self.counting(hit + 1):
                    answer(self.decode, prompt[:hit] + [7], max_tokens=1)
            # vLLM counts a prompt of one token as computed, even if it was loaded.
            counted, size = loaded * (len(prompt) > 1), self.decode.metric(BYTES)
            with self.counting(len(prompt), external_kv_transfer=counted, local_cache_hit=hit):
                if is_control:
                    fields = self.offer(prompt)
                    probe(self.prefill, "zero_cache")
                    text = answer(self.decode, prompt, kv_transfer_params=fields)
                else:
                    text = answer(self.front, prompt)
            assert (self.decode.metric(BYTES) > size) == (loaded > 0)
            # Decode always computes the last token, so a prompt of one cannot depend on a load.
            assert (text != expected) == (is_control and len(prompt) > 1)
        forget(self.prefill, self.decode)


def server(model, role, flags="", *, variables=None, policy="fail", **settings):
    transfer = {**KVFERRY, "kv_role": role, "kv_load_failure_policy": policy}
    variables = {
        "VLLM_SERVER_DEV_MODE": "1",
        "VLLM_LOG_STATS_INTERVAL": "1",
        "PYTHONPATH": str(Path(__file__).parent),
        **(variables or {}),
    }
    flags = ["--worker-extension-cls", "probe.Probe", *flags.split()]
    return vllm(str(model), {**transfer, "kv_connector_extra_config": settings}, flags, variables)


@contextlib.contextmanager
def serve(model, prefill_flags="", decode_flags="", **options):
    with (
        server(model, "kv_producer", prefill_flags, **options) as prefill,
        server(model, "kv_consumer", decode_flags, **options) as decode,
        router(prefill.wait(), decode.wait()) as front,
    ):
        pair = Pair(prefill, decode, front.wait())
        try:
            yield pair
        finally:
            for name, it in (("prefill", prefill), ("decode", decode)):
                print(
                    name, *(line for line in it.log().splitlines() if "INFO" not in line), sep="\n"
                )
