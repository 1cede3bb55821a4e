"""The keys under which a prompt's blocks are stored."""

import hashlib
import math

from vllm.config import VllmConfig
from vllm.v1.kv_cache_interface import KVCacheConfig
from vllm.v1.request import Request

_TAG_BYTES = 8
_WHOLE = bytes(4)


class StoreKeys:
    """A key is a tag of the weights, a position within one of vLLM's block hashes, and that hash.

    Those hashes cover the whole prefix, with its LoRA, its multimodal inputs and its cache salt.
    """

    def __init__(
        self, config: VllmConfig, cache: KVCacheConfig, weights: str | None, block_tokens: int
    ) -> None:
        model = config.model_config
        # A served name and a branch may stay while the weights behind them change.
        default = (model.model, getattr(model.hf_config, "_commit_hash", None))
        name = ascii((weights or default, str(model.dtype)))
        self._tag = hashlib.sha256(name.encode()).digest()[:_TAG_BYTES]
        self._left_out: int = config.num_reprefillable_tokens
        self.block_tokens = block_tokens
        self.hash_tokens: int = cache.hash_block_size
        self.unit = math.lcm(self.hash_tokens, *(it.block_size for it in cache.kv_cache_groups))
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
