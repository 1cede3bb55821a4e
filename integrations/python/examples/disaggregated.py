"""Answers a question with a prefill server, a decode server and a router."""

import argparse
import signal
import sys

from servers import KVFERRY, router, until, vllm


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("model")
    parser.add_argument("question", nargs="?", default="What is the capital of France?")
    args = parser.parse_args()
    signal.signal(signal.SIGTERM, lambda *_: sys.exit(1))

    print("Starting two vLLM servers, which takes a minute or two.", file=sys.stderr)
    with (
        vllm(args.model, {**KVFERRY, "kv_role": "kv_producer"}) as prefill,
        vllm(args.model, {**KVFERRY, "kv_role": "kv_consumer"}) as decode,
        router(prefill.wait(), decode.wait()) as front,
    ):
        messages = [{"role": "user", "content": args.question}]
        request = {"model": "model", "messages": messages, "temperature": 0, "max_tokens": 60}
        reply = front.wait().post("/v1/chat/completions", request)
        print(f"{args.question}\n{reply['choices'][0]['message']['content']}\n")

        def loaded() -> float:
            name = "vllm:prompt_tokens_by_source_total"
            return decode.metric(name, source="external_kv_transfer")

        until(loaded, "decode's metrics")
        size = decode.metric("vllm:kvferry_bytes_total") / 2**20
        time = decode.metric("vllm:kvferry_load_seconds_sum") * 1e3
        print(f"Decode loaded {loaded():.0f} tokens from prefill: {size:.1f} MiB in {time:.1f} ms.")


if __name__ == "__main__":
    main()
