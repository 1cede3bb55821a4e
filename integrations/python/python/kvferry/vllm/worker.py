"""The connector in a worker's process. It owns the rank's engine, and carries out orders."""

import functools
import logging

import torch
from vllm import envs
from vllm.config import VllmConfig
from vllm.distributed.kv_transfer.kv_connector.v1.base import KVConnectorTransferResults
from vllm.distributed.parallel_state import get_pp_group, get_tp_group
from vllm.logger import init_logger
from vllm.v1.kv_cache_interface import KVCacheConfig

from .._native import DirectoryConfig, Engine, Store
from ..errors import ModelError
from .cache import Cache
from .description import Description, describe
from .groups import transferred_groups
from .loader import Loader
from .orders import (
    Abort,
    CancelStream,
    ClearStore,
    Expect,
    Grow,
    Load,
    Offer,
    Orders,
    Report,
    Save,
    WorkerAddress,
    WorkerStore,
)
from .saver import Saver
from .sender import Sender
from .settings import Settings, StoreSettings
from .stats import TransferStats
from .tracing import start_traced

logger = init_logger("vllm.kvferry")

# While only transfers are pending, vLLM runs an empty step each millisecond, which takes a core
# from the copy. Such a step waits up to this long for a transfer, and a new request waits with it.
_IDLE_WAIT_SECONDS = 0.005
# Of the time that vLLM gives a worker to exit, its drain leaves this much for everything else.
_TEARDOWN_SECONDS = 2


class Worker:
    def __init__(
        self,
        vllm_config: VllmConfig,
        config: KVCacheConfig,
        settings: Settings,
        caches: dict[str, torch.Tensor],
    ) -> None:
        logging.getLogger("kvferry").parent = logger
        description, parallel = describe(vllm_config, config, caches), vllm_config.parallel_config
        tp = parallel.tensor_parallel_size
        rank = get_pp_group().rank_in_group * tp + get_tp_group().rank_in_group
        number = parallel.data_parallel_index * parallel.world_size + rank
        start = functools.partial(
            Engine,
            description.model.build(),
            **description.split,
            rank=rank,
            listen=settings.address(settings.port, number),
            advertise=None if settings.advertise is None else str(settings.advertise),
            ports=settings.ports,
            http=None
            if settings.http_port is None
            else settings.address(settings.http_port, number),
            secret_file=settings.secret_file,
            tls=settings.tls and settings.tls.config(),
            timeout=settings.kv_lease_duration,
            transport=settings.transport,
            lane=settings.lane,
            gpu_sms=settings.gpu_sms,
            copy_engines=settings.copy_engines,
            tcp_streams=settings.tcp_streams,
            net_devices=settings.net_devices,
            checksums=settings.checksums,
            store=settings.store and _store(settings.store, description, number),
            directory=_directory(settings, vllm_config),
        )
        self._engine = start_traced(start, vllm_config.observability_config.otlp_traces_endpoint)
        cache = Cache(self._engine, description, config, caches)
        self.address = WorkerAddress(self._engine.advertised, description.key_rows)
        # With microbatches, a layer's hook runs before the layer is written for every token.
        self._layers = {} if parallel.use_ubatching else description.layers
        self._stats = TransferStats()
        self._sender = Sender(self._engine, cache, self._stats)
        is_alone = len(config.kv_cache_groups) == 1
        only_group = transferred_groups(vllm_config, config)[0] if is_alone else None
        self._loader = Loader(self._engine, cache, self._stats, settings, only_group)
        self._report = Report()
        self._invalid_blocks: set[int] = set()
        self._is_idle = False
        self._saver: Saver | None = None
        if settings.store is not None:
            stage = get_pp_group().rank_in_group if get_tp_group().rank_in_group == 0 else None
            self._saver = Saver(self._engine, cache, self._stats, stage, settings.load_timeout)
            self.address.store = WorkerStore(
                self._engine.address,
                description.model,
                description.key_rows * description.row_tokens,
                not all(group.is_paged for group in description.groups.values()),
                self._saver.take_changes(),
            )

        ucx = self._engine.ucx_version
        transport = f"UCX {ucx}" if ucx else "its built-in TCP"
        logger.info("kvferry listens on %s, over %s", self.address.address, transport)
        if self._engine.http_address is not None:
            logger.info("kvferry serves its metrics on %s", self._engine.http_address)
        if description.row_tokens > 1:
            logger.warning(
                "kvferry does not know the order within this attention back end's pages, so "
                "prefill and decode need the same back end, layout, block size and TP"
            )

    def begin_step(self, orders: Orders) -> None:
        """This runs before the forward pass, so that transfers overlap it."""
        self._is_idle = orders.is_idle
        for order in orders.orders:
            match order:
                case Offer():
                    self._sender.offer(order)
                case Grow():
                    self._sender.grow(order)
                case CancelStream():
                    self._sender.cancel_stream(order.request_id)
                case Expect():
                    self._loader.expect(order.remote)
                case Load():
                    self._loader.load(order)
                case Abort():
                    self._loader.forget(order.transfer_id)
                    self._engine.abort(order.transfer_id)
                case Save() if self._saver:
                    self._saver.save(order)
                case ClearStore() if self._saver:
                    self._saver.clear()
        self._loader.renew_if_due()

    def layer_written(self, name: str) -> None:
        layer = self._layers.get(name)
        if layer is not None:
            self._sender.layers_written(range(layer, layer + 1))

    def end_step(self) -> None:
        self._sender.end_step()
        if self._saver is not None:
            self._saver.end_step()

    def take_results(self) -> KVConnectorTransferResults:
        timeout, self._is_idle = _IDLE_WAIT_SECONDS * self._is_idle, False
        sent = self._sender.take_sent(0 if self._loader.is_loading() else timeout)
        if self._saver is not None:
            self._saver.add_to(self._report, 0 if self._loader.is_loading() else timeout)
        loaded = self._loader.take_results(timeout, self._report)
        self._invalid_blocks |= loaded.invalid_blocks
        return KVConnectorTransferResults(sent, loaded.ended, loaded.failed)

    def take_invalid_blocks(self) -> set[int]:
        blocks, self._invalid_blocks = self._invalid_blocks, set()
        return blocks

    def take_report(self) -> Report | None:
        self._report.ended_streams.update(self._sender.take_ended_streams())
        if not self._report:
            return None
        report, self._report = self._report, Report()
        return report

    def take_stats(self) -> TransferStats | None:
        if self._stats.is_empty():
            return None
        stats = TransferStats(self._stats.data.copy())
        self._stats.reset()
        return stats

    def shutdown(self) -> None:
        self._engine.shutdown(max(0, envs.VLLM_WORKER_SHUTDOWN_TIMEOUT_SECONDS - _TEARDOWN_SECONDS))


def _store(settings: StoreSettings, description: Description, worker: int) -> Store:
    if description.row_tokens > 1 and any(it.window for it in description.model.components):
        raise ModelError(
            "with this attention back end, kvferry cannot store a sliding window; choose another "
            "with --attention-backend"
        )
    folder = settings.disk_path and settings.disk_path.expanduser() / f"worker-{worker}"
    return Store(
        description.block_rows,
        host_bytes=settings.host_bytes,
        disk=(folder, settings.disk_bytes) if folder else None,
        layout=description.store_layout(),
        write_behind=settings.write_behind,
    )


def _directory(settings: Settings, vllm_config: VllmConfig) -> DirectoryConfig | None:
    """The directory names a server by its engine id, which differs for each of its DP ranks."""
    if settings.store is None or settings.store.directory is None:
        return None
    return settings.store.directory.config(settings.tls, vllm_config.kv_transfer_config.engine_id)
