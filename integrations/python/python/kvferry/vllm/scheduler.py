"""The connector in the scheduler's process. It moves no byte, and gives the workers orders."""

from collections.abc import Mapping
from typing import Any

from vllm.config import VllmConfig
from vllm.v1.core.block_pool import BlockPool
from vllm.v1.core.kv_cache_manager import KVCacheBlocks
from vllm.v1.core.sched.output import SchedulerOutput
from vllm.v1.kv_cache_interface import KVCacheConfig
from vllm.v1.metrics.cache_hit_source import CacheHitSource
from vllm.v1.outputs import KVConnectorOutput
from vllm.v1.request import Request

from .decode_scheduler import DecodeScheduler
from .groups import transferred_groups
from .loads import Loads
from .orders import BlockTables, Order, Orders, Report, WorkerAddress
from .params import describe_server
from .prefill_scheduler import PrefillScheduler
from .prompt import PromptRules
from .settings import Settings
from .store_scheduler import StoreScheduler


class Scheduler:
    def __init__(
        self, vllm_config: VllmConfig, cache: KVCacheConfig, pool: BlockPool, settings: Settings
    ) -> None:
        self._transfer_config = vllm_config.kv_transfer_config
        self._config, self._cache, self._pool, self._settings = vllm_config, cache, pool, settings
        self._orders: list[Order] = []
        self._server: dict[str, Any] = {}
        rules, groups = PromptRules(vllm_config, cache), transferred_groups(vllm_config, cache)
        workers = vllm_config.parallel_config.world_size
        self._prefill = PrefillScheduler(rules, groups, pool, workers, self._orders)
        self._loads = Loads(groups, pool, self._orders)
        self._decode = DecodeScheduler(rules, self._loads, settings, self._orders)
        self.store: StoreScheduler | None = None
        self._last_load_was_offered = False

    def set_workers(self, workers: Mapping[tuple[int, int], WorkerAddress]) -> None:
        self._server = describe_server(self._transfer_config.engine_id, workers)
        if self._settings.store is not None:
            known = (self._config, self._cache, self._settings.store, self._settings.tls, workers)
            self.store = StoreScheduler(*known, self._pool, self._loads, self._orders)

    def add(self, request: Request) -> None:
        params = request.kv_transfer_params if isinstance(request.kv_transfer_params, dict) else {}
        if params.get("do_remote_decode") and self._transfer_config.is_kv_producer:
            self._prefill.add(request)
        elif params.get("do_remote_prefill") and self._transfer_config.is_kv_consumer:
            self._decode.add(request)
        if self.store is not None:
            self.store.add(request, self._decode.has_offer_for(request))

    def tokens_to_load(self, request: Request, local_tokens: int) -> int | None:
        """`None` asks vLLM to look the request up again, since its hit may have a partial block."""
        if self._loads.evict_partial_blocks():
            return None
        if self._decode.has_offer_for(request):
            return self._decode.tokens_to_load(request, local_tokens)
        return 0 if self.store is None else self.store.tokens_to_load(request, local_tokens)

    def allocated(self, request: Request, blocks: KVCacheBlocks, tokens: int) -> None:
        self._loads.evict_partial_blocks()
        self._last_load_was_offered = self._decode.has_offer_for(request)
        if self._last_load_was_offered:
            self._decode.allocated(request, blocks, tokens)
        elif self.store is not None:
            self.store.allocated(request, blocks, tokens)

    def sources(self, request: Request, tokens: int) -> dict[CacheHitSource, int]:
        """vLLM asks this right after `allocated`."""
        if self.store is None or self._last_load_was_offered:
            return {CacheHitSource.P2P: tokens} if tokens else {}
        return self.store.sources(request, tokens)

    def finish(self, request: Request, tables: BlockTables) -> dict[str, Any] | None:
        self._decode.finish(request)
        self._loads.finish(request)
        if self.store is not None:
            self.store.finish(request, tables)
        offer = self._prefill.finish(request, tables)
        return offer and self._server | offer

    def will_free_blocks(self) -> bool:
        return self._prefill.will_free_blocks() or bool(self.store and self.store.saves)

    def needs_a_step(self) -> bool:
        is_storing = self.store is not None and bool(self.store.saves or self.store.has_events())
        return bool(self._orders or self._prefill.streamed) or is_storing

    def take_orders(self, output: SchedulerOutput) -> Orders:
        self._prefill.step(output)
        if self.store is not None:
            self.store.step(output)
        self._loads.evict_partial_blocks()
        orders = Orders(self._orders.copy(), is_idle=not output.total_num_scheduled_tokens)
        self._orders.clear()
        return orders

    def take_output(self, output: KVConnectorOutput) -> None:
        report = output.kv_connector_worker_meta
        if isinstance(report, Report):
            self._prefill.take_report(report)
            self._loads.take_report(report)
            if self.store is not None:
                self.store.take_report(report)
        self._loads.loaded(output.finished_recving or ())
