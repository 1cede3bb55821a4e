"""The store's part in the scheduler: which requests load a stored prefix, and how much of it."""

from collections.abc import Mapping
from dataclasses import dataclass

from vllm.config import VllmConfig
from vllm.distributed.kv_events import KVCacheEvent
from vllm.v1.core.block_pool import BlockPool
from vllm.v1.core.kv_cache_manager import KVCacheBlocks
from vllm.v1.core.sched.output import SchedulerOutput
from vllm.v1.kv_cache_interface import KVCacheConfig
from vllm.v1.metrics.cache_hit_source import CacheHitSource
from vllm.v1.request import Request, RequestStatus

from .catalog import LocalCatalog, PeerCatalog, PeerLookup
from .groups import transferred_groups
from .loads import Loads
from .orders import BlockTables, ClearStore, Extent, Order, Report, WorkerAddress
from .saves import Saves
from .settings import StoreSettings, TlsSettings
from .store_keys import StoreKeys


@dataclass
class _Tracked:
    request: Request
    keys: list[bytes]
    """Those of the prefix that may be loaded."""
    lookup: PeerLookup | None = None
    local_tokens: int = 0
    branch: int = 0
    may_load: bool = True
    """After a load has failed, the request is computed."""


class StoreScheduler:
    def __init__(
        self,
        config: VllmConfig,
        cache: KVCacheConfig,
        settings: StoreSettings,
        tls: TlsSettings | None,
        workers: Mapping[tuple[int, int], WorkerAddress],
        pool: BlockPool,
        loads: Loads,
        orders: list[Order],
    ) -> None:
        first, events = workers[0, 0], config.kv_events_config
        groups = transferred_groups(config, cache)
        assert first.store is not None
        self._keys = StoreKeys(config, cache, settings.weights, first.store.block_tokens)
        paged_group = next((group.index for group in groups if group.is_paged), None)
        publishes = events is not None and events.enable_kv_cache_events
        self._local = LocalCatalog(workers, self._keys, publishes, paged_group)
        self._peers = PeerCatalog(settings.directory, tls, first) if settings.directory else None
        self.saves = Saves(groups, pool, self._keys, self._local.events, len(workers), orders)
        self._loads, self._orders = loads, orders
        self._has_state = not all(group.is_paged for group in groups)
        self._pool = pool
        self._requests: dict[str, _Tracked] = {}
        self._loading: dict[str, tuple[Request, set[bytes]]] = {}

    def add(self, request: Request, has_offer: bool) -> None:
        tracked = self._requests[request.request_id] = _Tracked(request, [])
        tracked.may_load = not request.skip_reading_external_kv
        if self._peers is not None and tracked.may_load and not has_offer:
            tracked.lookup = self._peers.look_up(self._loadable_keys(tracked))

    def may_load(self, request: Request) -> bool:
        tracked = self._requests.get(request.request_id)
        if tracked is None or not tracked.may_load:
            return False
        is_at_a_peer = tracked.lookup is not None and tracked.lookup.keys() != 0
        return is_at_a_peer or self._local.prefixes(self._loadable_keys(tracked), 0)[1] > 0

    def tokens_to_load(self, request: Request, local_tokens: int) -> int | None:
        """`None` asks vLLM to look the request up again."""
        tracked, size = self._requests.get(request.request_id), self._keys.block_tokens
        if tracked is None or not tracked.may_load:
            return 0
        keys, first = self._loadable_keys(tracked), local_tokens // size
        if first >= len(keys):
            return 0
        stored, usable = self._local.prefixes(keys, first)
        at_a_peer = tracked.lookup.keys() if tracked.lookup and usable < len(keys) else 0
        if at_a_peer is None or self._is_being_loaded(keys[first]):
            return None
        tracked.local_tokens, tracked.branch = local_tokens, stored * size
        end = self._keys.last_boundary(request, max(usable, at_a_peer) * size)
        # A peer with other block sizes may have its checkpoint where no load here can end.
        if self._has_state and end != at_a_peer * size:
            end = usable * size
        return max(0, end - local_tokens)

    def allocated(self, request: Request, blocks: KVCacheBlocks, tokens: int) -> None:
        if tokens == 0:
            return
        start = self._requests[request.request_id].local_tokens
        wanted = range(start, start + tokens)
        keys = self._keys.of(request, wanted)
        self._loads.start(request, None, Extent(keys, wanted, blocks.get_block_ids()))
        self._loading[request.request_id] = request, set(keys)

    def sources(self, request: Request, tokens: int) -> dict[CacheHitSource, int]:
        start = self._requests[request.request_id].local_tokens
        return self._local.sources(self._keys.of(request, range(start, start + tokens)))

    def step(self, output: SchedulerOutput) -> None:
        waits = RequestStatus.WAITING_FOR_REMOTE_KVS
        self._loading = {name: it for name, it in self._loading.items() if it[0].status == waits}
        if self._local.events is not None:
            self._local.events.follow(self._pool.kv_event_queue)
        for request_id in output.kv_connector_block_state.req_ids:
            tracked = self._requests.get(request_id)
            if tracked is not None:
                self.saves.step(tracked.request, tracked.branch, output)

    def finish(self, request: Request, tables: BlockTables) -> None:
        if self._requests.pop(request.request_id, None) is not None:
            self.saves.finish(request, tables)

    def take_report(self, report: Report) -> None:
        self._local.apply(report.changes)
        self.saves.take_report(report)
        for request_id in report.failed_loads.keys() & self._requests.keys():
            self._requests[request_id].may_load = False

    def reset(self) -> None:
        self._local.reset()
        self.saves.drop_unsent()
        self._orders.append(ClearStore())
        for tracked in self._requests.values():
            tracked.lookup = None

    def has_events(self) -> bool:
        events = self._local.events
        return events is not None and bool(events.pending or self._pool.kv_event_queue)

    def take_events(self) -> list[KVCacheEvent]:
        if self._local.events is None:
            return []
        events, self._local.events.pending = self._local.events.pending, []
        return events

    def _loadable_keys(self, tracked: _Tracked) -> list[bytes]:
        """The last token is always computed. A preempted request has more tokens than before."""
        request = tracked.request
        end = self._keys.last_boundary(request, request.num_tokens - 1)
        if request.resumable or len(tracked.keys) * self._keys.block_tokens != end:
            tracked.keys = self._keys.of(request, range(end))
        return tracked.keys

    def _is_being_loaded(self, key: bytes) -> bool:
        """vLLM's own cache has the block once that load has ended, so one load serves both."""
        waits = RequestStatus.WAITING_FOR_REMOTE_KVS
        return any(key in keys and it.status == waits for it, keys in self._loading.values())
