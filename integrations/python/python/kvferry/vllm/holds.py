"""Keeps blocks from vLLM's allocator while a worker's engine may still touch them."""

from collections.abc import Iterable, Iterator
from dataclasses import dataclass, field

from vllm.v1.core.block_pool import BlockPool


@dataclass
class _Hold:
    workers: int = 0
    block_ids: dict[int, None] = field(default_factory=dict)


class Holds:
    """Each hold lasts until every worker that it was made for has released it."""

    def __init__(self, pool: BlockPool) -> None:
        self._pool = pool
        self._holds: dict[str, _Hold] = {}

    def __bool__(self) -> bool:
        return bool(self._holds)

    def __iter__(self) -> Iterator[str]:
        return iter(self._holds)

    def __contains__(self, request_id: str) -> bool:
        return request_id in self._holds

    def add(self, request_id: str, block_ids: Iterable[int], workers: int) -> None:
        hold = self._holds.setdefault(request_id, _Hold())
        null = self._pool.null_block.block_id
        added = dict.fromkeys(it for it in block_ids if it != null and it not in hold.block_ids)
        self._pool.touch([self._pool.blocks[block] for block in added])
        hold.block_ids |= added
        hold.workers += workers

    def release(self, request_id: str, workers: int) -> None:
        hold = self._holds[request_id]
        hold.workers -= workers
        if hold.workers == 0:
            del self._holds[request_id]
            # vLLM evicts in this order, and a prompt's last blocks should go first.
            self._pool.free_blocks([self._pool.blocks[it] for it in reversed(hold.block_ids)])
