"""How much of a prompt is transferred, and the digest that both sides must agree on."""

import hashlib
from array import array
from dataclasses import dataclass

from vllm.config import VllmConfig
from vllm.v1.core.kv_cache_utils import generate_block_hash_extra_keys
from vllm.v1.kv_cache_interface import KVCacheConfig
from vllm.v1.request import Request

from .groups import transferred_groups


@dataclass(frozen=True)
class Prompt:
    tokens: int
    digest: bytes
    """Keys are made of this, so fields that were meant for another prompt load nothing."""


class PromptRules:
    def __init__(self, vllm_config: VllmConfig, cache_config: KVCacheConfig) -> None:
        groups = transferred_groups(vllm_config, cache_config)
        self.has_state = not all(group.is_paged for group in groups)
        # Decode computes the last token again. State cannot be rewound for that, and a window
        # would have dropped its oldest token, so prefill stops before it.
        self._left_out: int = max(int(self.has_state), vllm_config.num_reprefillable_tokens)
        self._hashing = (cache_config.hash_block_size, vllm_config.num_hash_lookahead_tokens)

    def read(self, request: Request) -> Prompt | None:
        """Returns `None` if decode must compute all of the prompt."""
        tokens = request.num_prompt_tokens - self._left_out
        cannot_shorten = self._left_out and request.prompt_embeds is not None
        if tokens <= 0 or cannot_shorten or request.skip_reading_external_kv:
            return None
        others, _ = generate_block_hash_extra_keys(request, 0, request.num_prompt_tokens, 0)
        digest = hashlib.sha256(ascii((tokens, others)).encode())
        digest.update(array("q", request.prompt_token_ids or ()))
        return Prompt(tokens, digest.digest()[:20])

    def shorten(self, request: Request, prompt: Prompt) -> None:
        """Makes prefill compute the prompt's transferred tokens, and no others."""
        if self._left_out:
            del request.prompt_token_ids[prompt.tokens :]
            del request._all_token_ids[prompt.tokens :]
            request.num_prompt_tokens, request.max_tokens = prompt.tokens, 1
            request.truncate_block_hashes(*self._hashing)
