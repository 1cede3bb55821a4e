"""The class that vLLM loads. It passes each call to the scheduler's half or to the worker's."""

from typing import Any

import torch
from vllm.config import KVTransferConfig, VllmConfig
from vllm.config.kv_transfer import KVCacheAccess
from vllm.distributed.kv_events import KVCacheEvent
from vllm.distributed.kv_transfer.kv_connector.v1.base import (
    KVConnectorBase_V1,
    KVConnectorRole,
    KVConnectorTransferResults,
    SupportsHMA,
)
from vllm.v1.core.block_pool import BlockPool
from vllm.v1.core.kv_cache_manager import KVCacheBlocks
from vllm.v1.core.sched.output import SchedulerOutput
from vllm.v1.kv_cache_interface import KVCacheConfig
from vllm.v1.metrics.cache_hit_source import CacheHitSource
from vllm.v1.outputs import KVConnectorOutput
from vllm.v1.request import Request

from ..errors import ConfigError
from .orders import BlockTables, Orders, Report, WorkerAddress
from .scheduler import Scheduler
from .settings import Settings
from .stats import TransferMetrics, TransferStats
from .worker import Worker


class KvferryConnector(KVConnectorBase_V1, SupportsHMA):
    _scheduler: Scheduler
    _worker: Worker

    def __init__(
        self, vllm_config: VllmConfig, role: KVConnectorRole, kv_cache_config: KVCacheConfig
    ) -> None:
        super().__init__(vllm_config, role, kv_cache_config)
        self._settings = Settings.read(self._kv_transfer_config.kv_connector_extra_config)
        self._has_worker = False
        if vllm_config.parallel_config.prefill_context_parallel_size > 1:
            raise ConfigError(
                "kvferry does not support prefill context parallelism; use TP, PP or "
                "--decode-context-parallel-size"
            )
        if self._settings.store is not None:
            self._check_store(vllm_config)

    def _check_store(self, vllm_config: VllmConfig) -> None:
        if self._kv_transfer_config.kv_load_failure_policy != "recompute":
            raise ConfigError(
                "a block may leave the store just before it is loaded, which would fail its "
                'request; set "kv_load_failure_policy": "recompute"'
            )
        if not vllm_config.cache_config.enable_prefix_caching:
            raise ConfigError(
                "without its own prefix cache, vLLM does not promise that equal hashes mean equal "
                "blocks; give a server with a store --enable-prefix-caching"
            )

    @property
    def supports_transfer_polling(self) -> bool:
        return True

    @classmethod
    def kv_cache_access(cls, kv_transfer_config: KVTransferConfig) -> KVCacheAccess:
        # On one host, a source maps the target's GPU memory through CUDA IPC.
        return KVCacheAccess.REGISTERS | KVCacheAccess.LEGACY_IPC

    @classmethod
    def supports_sleep_mode(cls, kv_transfer_config: KVTransferConfig) -> bool:
        return False

    @classmethod
    def build_kv_connector_stats(cls, data: dict[str, Any] | None = None) -> TransferStats:
        return TransferStats(data or {})

    @classmethod
    def build_prom_metrics(
        cls,
        vllm_config: VllmConfig,
        metric_types: dict[Any, Any],
        labelnames: list[str],
        per_engine_labelvalues: dict[int, list[object]],
    ) -> TransferMetrics:
        return TransferMetrics(vllm_config, metric_types, labelnames, per_engine_labelvalues)

    # The scheduler calls these.

    def bind_gpu_block_pool(self, gpu_block_pool: BlockPool) -> None:
        cache = self._kv_cache_config
        self._scheduler = Scheduler(self._vllm_config, cache, gpu_block_pool, self._settings)

    def set_xfer_handshake_metadata_pp_aware(
        self, metadata: dict[tuple[int, int], WorkerAddress]
    ) -> None:
        self._scheduler.set_workers(metadata)

    def on_new_request(self, request: Request) -> None:
        self._scheduler.add(request)

    def get_num_new_matched_tokens(
        self, request: Request, num_computed_tokens: int
    ) -> tuple[int | None, bool]:
        tokens = self._scheduler.tokens_to_load(request, num_computed_tokens)
        return tokens, bool(tokens)

    def get_loaded_kv_cache_group_ids(self, request: Request) -> tuple[int, ...]:
        return tuple(self._kv_cache_config.transfer_group_ids)

    def update_state_after_alloc(
        self, request: Request, blocks: KVCacheBlocks, num_external_tokens: int
    ) -> None:
        self._scheduler.allocated(request, blocks, num_external_tokens)

    def get_external_cache_hit_sources(
        self, request: Request, num_external_tokens: int
    ) -> dict[CacheHitSource, int]:
        return self._scheduler.sources(request, num_external_tokens)

    def may_load_async(self, request: Request) -> bool:
        store = self._scheduler.store
        return bool(super().may_load_async(request) or (store and store.may_load(request)))

    def build_connector_meta(self, scheduler_output: SchedulerOutput) -> Orders:
        return self._scheduler.take_orders(scheduler_output)

    def update_connector_output(self, connector_output: KVConnectorOutput) -> None:
        self._scheduler.take_output(connector_output)

    def request_finished_all_groups(
        self, request: Request, block_ids: BlockTables
    ) -> tuple[bool, dict[str, Any] | None]:
        params = self._scheduler.finish(request, block_ids)
        return params is not None, params

    def has_pending_block_frees(self) -> bool:
        return self._scheduler.will_free_blocks()

    def has_pending_push_work(self) -> bool:
        return self._scheduler.needs_a_step()

    def take_events(self) -> list[KVCacheEvent]:
        return [] if self._scheduler.store is None else self._scheduler.store.take_events()

    def reset_cache(self) -> bool:
        if self._scheduler.store is not None:
            self._scheduler.store.reset()
        return True

    # Workers call these.

    def register_kv_caches(self, kv_caches: dict[str, torch.Tensor]) -> None:
        self._worker = Worker(self._vllm_config, self._kv_cache_config, self._settings, kv_caches)
        self._has_worker = True

    def get_handshake_metadata(self) -> WorkerAddress:
        return self._worker.address

    def bind_connector_metadata(self, connector_metadata: Orders) -> None:
        super().bind_connector_metadata(connector_metadata)
        self._worker.begin_step(connector_metadata)

    def start_load_kv(self, forward_context: object, **kwargs: object) -> None:
        """Loads have started already, with the step's metadata."""

    def wait_for_layer_load(self, layer_name: str) -> None:
        """A request runs only after its load has ended."""

    def save_kv_layer(
        self, layer_name: str, kv_layer: object, attn_metadata: object, **kwargs: object
    ) -> None:
        self._worker.layer_written(layer_name)

    def wait_for_save(self) -> None:
        self._worker.end_step()

    def get_transfer_results(self, finished_req_ids: set[str]) -> KVConnectorTransferResults:
        return self._worker.take_results()

    def get_block_ids_with_load_errors(self) -> set[int]:
        return self._worker.take_invalid_blocks()

    def build_connector_worker_meta(self) -> Report | None:
        return self._worker.take_report()

    # Both call these.

    def get_kv_connector_stats(self) -> TransferStats | None:
        return self._worker.take_stats() if self._has_worker else None

    def shutdown(self) -> None:
        if self._has_worker:
            self._worker.shutdown()
