"""Hands a store's events on as vLLM's own KV events, which routers read."""

import math
from collections.abc import Iterable

import msgspec
from vllm.distributed.kv_events import (
    MEDIUM_CPU,
    MEDIUM_STORAGE,
    AllBlocksCleared,
    BlockRemoved,
    BlockStored,
    KVCacheEvent,
)
from vllm.v1.core.kv_cache_utils import (
    generate_block_hash_extra_keys,
    maybe_convert_block_hash,
    to_event_extra_keys,
)
from vllm.v1.request import Request

from .mirror import Mirror
from .orders import Change
from .store_keys import StoreKeys

_MEDIUMS = {"host": MEDIUM_CPU, "disk": MEDIUM_STORAGE}


class KvEvents:
    def __init__(self, keys: StoreKeys, mirror: Mirror, group: int | None) -> None:
        self._keys, self._mirror, self._group = keys, mirror, group
        self._block_size = math.lcm(keys.block_tokens, keys.hash_tokens)
        # The store keeps no tokens, so those of the blocks saved by this process are kept here.
        self._described: dict[bytes, BlockStored] = {}
        # Every stored key has an entry, in the order in which they came.
        self._parents: dict[bytes, bytes | None] = {}
        # A router may still list what this server's predecessor had in its memory.
        self.pending: list[KVCacheEvent] = [AllBlocksCleared()]
        self._last_clearing: KVCacheEvent | None = None

    def follow(self, unpublished: list[KVCacheEvent]) -> None:
        """When vLLM resets its own cache, routers forget every tier, so the store is told again."""
        clearing = next((it for it in unpublished if isinstance(it, AllBlocksCleared)), None)
        if clearing is not None and clearing is not self._last_clearing:
            self._last_clearing = clearing
            for tier, keys in self._mirror.blocks():
                for key in filter(keys.__contains__, self._parents):
                    self._add_stored(tier, key)

    def describe(self, request: Request, keys: list[bytes]) -> None:
        """Notes the tokens of a prefix that is about to be saved."""
        size, parent, next_input = self._block_size, None, 0
        step = size // self._keys.block_tokens
        for start, key in zip(range(0, 1 << 62, size), keys[step - 1 :: step], strict=False):
            extra, next_input = generate_block_hash_extra_keys(
                request, start, start + size, next_input
            )
            if key not in self._described:
                event = self._described[key] = self._stored(key, parent)
                event.token_ids = list(request.all_token_ids[start : start + size])
                event.extra_keys = to_event_extra_keys([extra])
                if self._keys.lookahead_tokens:
                    stop = start + size + self._keys.lookahead_tokens
                    event.lookahead_token_ids = [request.all_token_ids[start + size : stop]]
                if request.lora_request is not None:
                    event.lora_id = request.lora_request.adapter_id
                    event.lora_name = request.lora_request.name
            parent = key

    def forget_unstored(self, keys: Iterable[bytes]) -> None:
        for key in keys:
            if self._mirror.tier_of(key) is None:
                self._described.pop(key, None)
                self._parents.pop(key, None)

    def add(self, change: Change) -> None:
        """Call it before the mirror takes a clearing, and after it has taken any other change."""
        if change.kind not in ("stored", "removed"):
            for tier, keys in self._mirror.blocks():
                self._add_removed(tier, keys)
            self._described.clear()
            self._parents.clear()
        elif change.is_checkpoint:
            pass
        elif change.kind == "stored":
            self._parents[change.key] = self._last_hashed(change.parent)
            self._add_stored(change.tier, change.key)
        else:
            self._add_removed(change.tier, [change.key])
            self.forget_unstored([change.key])

    def _last_hashed(self, key: bytes | None) -> bytes | None:
        """Several of the store's blocks may make one of vLLM's, which the last of them names."""
        return key if key is None or self._keys.block_hash(key) else self._parents.get(key)

    def _add_stored(self, tier: str, key: bytes) -> None:
        if self._keys.block_hash(key) is not None:
            event = self._described.get(key) or self._stored(key, self._parents[key])
            self.pending.append(msgspec.structs.replace(event, medium=_MEDIUMS[tier]))

    def _add_removed(self, tier: str, keys: Iterable[bytes]) -> None:
        hashes = [it for it in map(self._hash, keys) if it is not None]
        if hashes:
            self.pending.append(BlockRemoved(hashes, _MEDIUMS[tier], group_idx=self._group))

    def _stored(self, key: bytes, parent: bytes | None) -> BlockStored:
        return BlockStored(
            block_hashes=[self._hash(key)],
            parent_block_hash=self._hash(parent) if parent else None,
            token_ids=[],
            block_size=self._block_size,
            lora_id=None,
            medium=None,
            lora_name=None,
            group_idx=self._group,
        )

    def _hash(self, key: bytes) -> bytes | int | None:
        block_hash = self._keys.block_hash(key)
        return None if block_hash is None else maybe_convert_block_hash(block_hash)
