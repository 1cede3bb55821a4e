"""A worker's registered cache, and the translation of vLLM's block tables into its slots."""

import torch
from vllm.utils.math_utils import cdiv
from vllm.v1.kv_cache_interface import KVCacheConfig

from .._native import Blocks, Engine
from ..errors import BlocksError
from .description import Description
from .groups import Group
from .orders import Extent

_NULL_BLOCK = 0


class Cache:
    def __init__(
        self,
        engine: Engine,
        description: Description,
        config: KVCacheConfig,
        caches: dict[str, torch.Tensor],
    ) -> None:
        self._description = description
        self._slot_tokens = description.block_rows * description.row_tokens
        self._absent = dict.fromkeys(component.name for component in description.model.components)
        self._config, self._caches = config, caches
        self._pool = engine.register(
            description.tensors, block_tokens=description.block_rows, shared_slots=True
        )

    def blocks(
        self, extent: Extent, *, key_rows: int | None = None, paged_only: bool = False
    ) -> Blocks:
        """`key_rows` is the source's block size. On a GPU, the blocks wait for the work so far."""
        row_tokens = self._description.row_tokens
        key_rows = key_rows or self._description.key_rows
        rows = range(extent.tokens.start // row_tokens, cdiv(extent.tokens.stop, row_tokens))
        keys, numbers = extent.keys, range(rows.start // key_rows, cdiv(rows.stop, key_rows))
        groups = {it for it in self._description.groups.values() if it.is_paged or not paged_only}
        slots = {group: self._slots(group, extent) for group in groups}
        # In whole pages, a window's length is only a bound, so its start is stated.
        starts = [it.first_token(extent.tokens) // row_tokens for it in groups if it.window]
        return Blocks(
            self._pool,
            [keys + it.to_bytes(4) for it in numbers] if isinstance(keys, bytes) else keys,
            tokens=rows,
            key_tokens=key_rows,
            components=self._absent
            | {name: slots.get(group) for name, group in self._description.groups.items()},
            windows_from=min(starts) if starts and row_tokens > 1 else rows.start,
            after=self.event(),
        )

    def rows_before(self, token: int) -> int:
        """The rows that are complete once every token before `token` is written."""
        return token // self._description.row_tokens

    def tokens_in(self, rows: int) -> int:
        return rows * self._description.row_tokens

    def event(self) -> torch.cuda.Event | None:
        """Records an event after the kernels that have been launched so far."""
        if self._pool.device is None:
            return None
        event = torch.cuda.Event()
        event.record()
        return event

    def zero_partial_blocks(self, extent: Extent) -> None:
        """A load leaves the rest of a block as it was, where another group's bytes can be NaNs."""
        if not self._config.needs_kv_cache_zeroing:
            return
        for group in set(self._description.groups.values()):
            edges = () if group.is_state else (group.first_token(extent.tokens), extent.tokens.stop)
            table = extent.tables[group.index]
            for block in {table[it // group.block_size] for it in edges if it % group.block_size}:
                for name in self._config.kv_cache_groups[group.index].layer_names:
                    self._caches[name].unflatten(0, (self._config.num_blocks, -1))[block].zero_()

    def _slots(self, group: Group, extent: Extent) -> list[int]:
        table, tokens = extent.tables[group.index], extent.tokens
        if group.draft_blocks is not None:
            slots = blocks = [table[max(0, len(table) - 1 - group.draft_blocks)]]
        else:
            span = self._slot_tokens * group.cp
            first, ratio = group.first_token(tokens), group.block_size // span
            blocks = list(table[first // group.block_size : cdiv(tokens.stop, group.block_size)])
            slots = blocks
            if ratio > 1:
                wanted = range(first // span, cdiv(tokens.stop, span))
                slots = [table[slot // ratio] * ratio + slot % ratio for slot in wanted]
        if _NULL_BLOCK in blocks:
            raise BlocksError(f"vLLM has no block for some of {tokens} in group {group.index}")
        return slots
