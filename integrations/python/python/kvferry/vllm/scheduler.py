"""The connector in the scheduler's process. It moves no byte, and gives the workers orders."""

from collections.abc import Mapping
from typing import Any

from vllm.config import VllmConfig
from vllm.v1.core.block_pool import BlockPool
from vllm.v1.core.sched.output import SchedulerOutput
from vllm.v1.kv_cache_interface import KVCacheConfig
from vllm.v1.outputs import KVConnectorOutput
from vllm.v1.request import Request

from .decode_scheduler import DecodeScheduler
from .groups import transferred_groups
from .orders import BlockTables, Order, Orders, Report, WorkerAddress
from .params import describe_server
from .prefill_scheduler import PrefillScheduler
from .prompt import PromptRules
from .settings import Settings


class Scheduler:
    def __init__(
        self, vllm_config: VllmConfig, cache: KVCacheConfig, pool: BlockPool, settings: Settings
    ) -> None:
        self._transfer_config = vllm_config.kv_transfer_config
        self._orders: list[Order] = []
        self._server: dict[str, Any] = {}
        rules, groups = PromptRules(vllm_config, cache), transferred_groups(cache)
        workers = vllm_config.parallel_config.world_size
        self.prefill = PrefillScheduler(rules, groups, pool, workers, self._orders)
        self.decode = DecodeScheduler(rules, groups, pool, settings, self._orders)

    def set_workers(self, workers: Mapping[tuple[int, int], WorkerAddress]) -> None:
        self._server = describe_server(self._transfer_config.engine_id, workers)

    def add(self, request: Request) -> None:
        params = request.kv_transfer_params
        if not isinstance(params, dict):
            return
        if params.get("do_remote_decode") and self._transfer_config.is_kv_producer:
            self.prefill.add(request)
        elif params.get("do_remote_prefill") and self._transfer_config.is_kv_consumer:
            self.decode.add(request)

    def finish(self, request: Request, tables: BlockTables) -> dict[str, Any] | None:
        self.decode.finish(request)
        offer = self.prefill.finish(request, tables)
        return offer and self._server | offer

    def needs_a_step(self) -> bool:
        return bool(self._orders or self.prefill.streamed)

    def take_orders(self, output: SchedulerOutput) -> Orders:
        self.prefill.step(output)
        self.decode.evict_partial_blocks()
        orders = Orders(self._orders.copy(), is_idle=not output.total_num_scheduled_tokens)
        self._orders.clear()
        return orders

    def take_output(self, output: KVConnectorOutput) -> None:
        report = output.kv_connector_worker_meta
        if isinstance(report, Report):
            self.prefill.take_report(report)
            self.decode.take_report(report)
        self.decode.loaded(output.finished_recving or ())
