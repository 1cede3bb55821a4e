"""The keys under which a prompt's blocks are stored."""

import hashlib
import json
import math

from vllm.config import VllmConfig
from vllm.v1.core.kv_cache_utils import resolve_dcp_kv_block_size
from vllm.v1.kv_cache_interface import KVCacheConfig
from vllm.v1.request import Request

_TAG_BYTES = 8
_WHOLE = bytes(4)
_INCIDENTAL_FIELDS = ("_name_or_path", "transformers_version")


def _tag(config: VllmConfig, weights: str | None) -> bytes:
    """Covers what changes a cache's values and not its shape, such as the weights and RoPE."""
    model, draft = config.model_config, config.speculative_config
    # A branch may keep its name while its commit changes.
    default = (model.model, getattr(model.revision, "resolved", model.revision))
    fields = model.hf_text_config.to_dict().items()
    settings = {name: it for name, it in fields if name not in _INCIDENTAL_FIELDS}
    is_made_up = config.load_config.load_format == "dummy"
    parts = (weights or default, settings, model.dtype, is_made_up, draft and draft.model)
    return hashlib.sha256(json.dumps(parts, default=str).encode()).digest()[:_TAG_BYTES]


class StoreKeys:
    """A key is a tag of the model, a position within one of vLLM's block hashes, and that hash.

    Those hashes cover the whole prefix, with its LoRA, its multimodal inputs and its cache salt.
    """

    def __init__(
        self, config: VllmConfig, cache: KVCacheConfig, weights: str | None, block_tokens: int
    ) -> None:
        self._tag = _tag(config, weights)
        self._left_out: int = config.num_reprefillable_tokens
        self.lookahead_tokens: int = config.num_hash_lookahead_tokens
        self.block_tokens = block_tokens
        self.hash_tokens: int = cache.hash_block_size
        cp = config.parallel_config.decode_context_parallel_size
        sizes = (resolve_dcp_kv_block_size(group, cp) for group in cache.kv_cache_groups)
        self.unit = math.lcm(self.hash_tokens, *sizes)
        """Every load and every save ends at a multiple of this many tokens."""

    def last_boundary(self, request: Request, tokens: int) -> int:
        """The longest prefix, of at most `tokens`, that can be saved or loaded."""
        hashed = len(request.block_hashes) * self.hash_tokens
        tokens = min(tokens, hashed, request.num_tokens - self._left_out)
        return max(0, int(tokens - tokens % self.unit))

    def of(self, request: Request, tokens: range) -> list[bytes]:
        hashes, size = request.block_hashes, self.hash_tokens
        ends = range(tokens.start + self.block_tokens, tokens.stop + 1, self.block_tokens)
        return [self._tag + (end % size).to_bytes(4) + hashes[(end - 1) // size] for end in ends]

    def is_own(self, key: bytes) -> bool:
        return key.startswith(self._tag)

    def block_hash(self, key: bytes) -> bytes | None:
        """vLLM's hash of the prefix that ends with the key's block, if there is one."""
        prefix = self._tag + _WHOLE
        return key.removeprefix(prefix) if key.startswith(prefix) else None
