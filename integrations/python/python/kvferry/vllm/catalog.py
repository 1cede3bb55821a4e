"""What the scheduler knows to be stored: on this server, and at the directory's holders."""

import time
from collections import Counter
from collections.abc import Mapping
from concurrent.futures import Future, ThreadPoolExecutor
from dataclasses import dataclass

from vllm.logger import init_logger
from vllm.v1.metrics.cache_hit_source import CacheHitSource

from .._native import Directory
from ..errors import DirectoryError
from .kv_events import KvEvents
from .mirror import Mirror
from .orders import Change, WorkerAddress
from .settings import DirectorySettings, TlsSettings
from .store_keys import StoreKeys

logger = init_logger("vllm.kvferry")

_SOURCES = {"host": CacheHitSource.HOST, "disk": CacheHitSource.DISK, None: CacheHitSource.P2P}
# After a lookup has failed, those of this many seconds are misses at once.
_PAUSE_SECONDS = 1


class LocalCatalog:
    """The ranks of a stage store the same keys, so the first rank of each speaks for it."""

    def __init__(
        self,
        workers: Mapping[tuple[int, int], WorkerAddress],
        keys: StoreKeys,
        publishes: bool,
        paged_group: int | None,
    ) -> None:
        stores = {
            stage: it.store for (stage, rank), it in workers.items() if rank == 0 and it.store
        }
        self._keys = keys
        self._mirrors = {stage: Mirror(store.has_state) for stage, store in stores.items()}
        # What a stage reports between a reset and its answer is of the old blocks.
        self._unanswered_resets: Counter[int] = Counter()
        self.events = KvEvents(keys, self._mirrors[0], paged_group) if publishes else None
        for store in stores.values():
            self.apply(store.held)

    def apply(self, changes: list[Change]) -> None:
        for change in changes:
            if change.kind == "reset":
                self._unanswered_resets[change.stage] -= 1
            elif not self._unanswered_resets[change.stage]:
                self._apply(change)

    def reset(self) -> None:
        for stage in self._mirrors:
            self._apply(Change(stage, "cleared"))
            self._unanswered_resets[stage] += 1

    def prefixes(self, keys: list[bytes], first: int) -> tuple[int, int]:
        """Where the stored keys from `first` on end, and where the usable ones do."""
        mirrors, step = self._mirrors.values(), self._keys.unit // self._keys.block_tokens
        end = first + min(mirror.prefix_of(keys[first:]) for mirror in mirrors)
        ends = range(end - end % step, first, -step)
        usable = (at for at in ends if all(it.can_end_at(keys[at - 1]) for it in mirrors))
        return end - end % step, next(usable, first)

    def sources(self, keys: list[bytes]) -> dict[CacheHitSource, int]:
        tiers = Counter(map(self._mirrors[0].tier_of, keys))
        return {_SOURCES[tier]: count * self._keys.block_tokens for tier, count in tiers.items()}

    def _apply(self, change: Change) -> None:
        events = self.events if change.stage == 0 else None
        if change.kind == "cleared":
            if events is not None:
                events.add(change)
            self._mirrors[change.stage].apply(change)
        elif self._keys.is_own(change.key):
            self._mirrors[change.stage].apply(change)
            if events is not None:
                events.add(change)


@dataclass
class PeerLookup:
    future: Future[int]
    deadline: float

    def keys(self) -> int | None:
        """The longest usable prefix that a peer holds, or `None` while that may still be learnt."""
        if self.future.done() and not self.future.cancelled():
            return self.future.result()
        if time.monotonic() < self.deadline:
            return None
        self.future.cancel()
        return 0


class PeerCatalog:
    """Lookups run on a thread, so that the scheduler never waits for the directory's server."""

    def __init__(
        self, settings: DirectorySettings, tls: TlsSettings | None, first: WorkerAddress
    ) -> None:
        assert first.store is not None
        model = first.store.model.build()
        self._directory = Directory(settings.config(tls), model, first.block_tokens)
        self._timeout, self._own_address = settings.timeout, first.store.listed_address
        self._threads = ThreadPoolExecutor(1, "kvferry-lookup")
        self._failed_at: float | None = None

    def look_up(self, keys: list[bytes]) -> PeerLookup:
        return PeerLookup(self._threads.submit(self._ask, keys), time.monotonic() + self._timeout)

    def _ask(self, keys: list[bytes]) -> int:
        if self._failed_at is not None and time.monotonic() < self._failed_at + _PAUSE_SECONDS:
            return 0
        try:
            holders = self._directory.lookup(keys)
        except DirectoryError as error:
            if self._failed_at is None:
                logger.warning("%s. Until then, peers' blocks are misses.", error)
            self._failed_at = time.monotonic()
            return 0
        self._failed_at = None
        others = (it.usable_blocks for it in holders if self._own_address not in it.sources)
        return next(others, 0)
