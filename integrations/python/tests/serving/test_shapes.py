"""Sides that differ in parallelism and block size, and models with several kinds of cache."""

from concurrent.futures import ThreadPoolExecutor

import pytest
from pair import answer, forget, probe, prompt, serve

TP2, PP2, BLOCK_64 = "--tensor-parallel-size 2", "--pipeline-parallel-size 2", "--block-size 64"
# vLLM's CPU kernel for Mamba cannot save a state in mid-step, which its prefix cache needs.
NO_HITS, SHORT_STEPS = "--no-enable-prefix-caching", "--max-num-batched-tokens 64 --max-num-seqs 32"
WHOLE_PAGES = "--worker-extension-cls unknown_back_end.Probe"


def long(*values):
    return pytest.param(*values, marks=pytest.mark.long)


@pytest.mark.parametrize(
    ("model", "prefill", "decode"),
    [
        ("gemma3", TP2, BLOCK_64),
        ("granite", NO_HITS, f"{NO_HITS} {TP2}"),
        long("llama", f"{TP2} {BLOCK_64}", ""),
        long("llama", PP2, TP2),
        long("gemma3", "", PP2),
        long("granite", f"{SHORT_STEPS} {TP2}", SHORT_STEPS),
        long("gemma3", WHOLE_PAGES, WHOLE_PAGES),
    ],
)
def test_the_text_is_the_same_as_alone(tiny, model, prefill, decode):
    left_out = int(model != "llama")
    with serve(tiny / model, prefill, decode) as pair:
        for tokens in (1, 2, 32, 64, 65, 129, 1003):
            pair.check(prompt(tokens), left_out=left_out)
        # The first hit ends inside the window, and the second before it.
        for tokens in () if NO_HITS in decode else (290, 1003):
            pair.check(prompt(tokens), hit=256, left_out=left_out)

        prompts = [prompt(50 + 7 * index) for index in range(32)]
        expected, total = [pair.alone(it) for it in prompts], sum(map(len, prompts))
        counting = pair.counting(total, external_kv_transfer=total - 32 * left_out)
        with counting, ThreadPoolExecutor(32) as threads:
            assert list(threads.map(lambda it: answer(pair.front, it), prompts)) == expected

        # A later prompt shares a loaded prefix, so whatever decode has cached of it must be whole.
        first = prompt(250)
        second = first[:224] + prompt(3)
        expected = pair.alone(second)
        forget(pair.prefill, pair.decode)
        probe(pair.decode, "zero_cache")
        answer(pair.front, first, max_tokens=1)
        assert answer(pair.decode, second) == expected
        forget(pair.prefill, pair.decode)


@pytest.mark.long
def test_mla_arrives_byte_for_byte(tiny):
    with serve(tiny / "deepseek", "--block-size 16", "--block-size 16") as pair:
        tokens = prompt(161)
        for server in (pair.prefill, pair.decode):
            probe(server, "zero_cache")
        fields = pair.offer(tokens)
        with pair.counting(161, external_kv_transfer=161):
            answer(pair.decode, tokens, max_tokens=1, kv_transfer_params=fields)
        [sent], [loaded] = (probe(it, "written_blocks") for it in (pair.prefill, pair.decode))
        # New servers give out blocks in order. Decode computes the last, of one token, again.
        assert [blocks[:10] for blocks in sent] == [blocks[:10] for blocks in loaded]
        assert [len(blocks) for blocks in loaded] == [11] * 4
        forget(pair.prefill, pair.decode)
