"""A worker's loads: renewing offers, loading them or stored prefixes, and reporting failures."""

import contextlib
import time
from dataclasses import dataclass, field

from vllm.logger import init_logger

from .._native import Engine, Request, SlotRelease
from ..errors import KvferryError
from ..results import Outcome
from ..transfer_set import TransferSet
from .cache import Cache
from .groups import Group
from .orders import Load, Remote, Report
from .settings import Settings
from .stats import TransferStats

logger = init_logger("vllm.kvferry")

_RENEWALS_A_LEASE = 6


@dataclass
class Loaded:
    """A failed load is also in `ended`, and is named by its request or by its blocks."""

    ended: set[str] = field(default_factory=set)
    failed: set[str] = field(default_factory=set)
    invalid_blocks: set[int] = field(default_factory=set)


class Loader:
    def __init__(
        self,
        engine: Engine,
        cache: Cache,
        stats: TransferStats,
        settings: Settings,
        only_group: Group | None,
    ) -> None:
        self._engine, self._cache, self._stats, self._settings = engine, cache, stats, settings
        # vLLM takes a partial load only where there is one group.
        self._only_group = only_group if only_group and only_group.is_paged else None
        self._loads: TransferSet[tuple[Load, SlotRelease]] = TransferSet()
        self._refused: list[Load] = []
        self._quarantines: dict[str, SlotRelease] = {}
        self._expected: set[str] = set()
        self._renewed_at = time.monotonic()

    def is_loading(self) -> bool:
        return len(self._loads) > 0

    def expect(self, remote: Remote) -> None:
        # The load hints again, and reports the same error.
        with contextlib.suppress(KvferryError):
            self._engine.hint(remote.transfer_id, remote.sources)
            self._engine.renew(remote.transfer_id)
            self._expected.add(remote.transfer_id)

    def forget(self, transfer_id: str) -> None:
        self._expected.discard(transfer_id)

    def renew_if_due(self) -> None:
        now = time.monotonic()
        if now - self._renewed_at > self._settings.kv_lease_duration / _RENEWALS_A_LEASE:
            self._renewed_at = now
            for transfer_id in self._expected:
                self._engine.renew(transfer_id)

    def load(self, order: Load) -> None:
        remote, timeout = order.remote, self._settings.load_timeout
        try:
            self._cache.zero_partial_blocks(order.extent)
            blocks = self._cache.blocks(
                order.extent, key_rows=remote.block_tokens if remote else None
            )
            if remote is not None:
                self._engine.hint(remote.transfer_id, remote.sources)
            request = Request(
                order.transfer_id,
                timeout=timeout,
                traceparent=order.traceparent,
                tracestate=order.tracestate,
            )
            transfer = self._engine.deliver(request, blocks)
            self._loads.add((order, transfer.release()), transfer)
        except KvferryError as error:
            logger.error("Request %s cannot be loaded: %s", order.request_id, error)
            self._refused.append(order)

    def take_results(self, timeout: float, report: Report) -> Loaded:
        """Waits up to `timeout` for a load to end, and adds to `report`."""
        loaded = Loaded()
        while self._refused:
            self._end(self._refused.pop(), None, loaded, report)
        for (order, release), outcome in self._loads.wait(timeout):
            self._end(order, outcome, loaded, report)
            if outcome.quarantined:
                self._quarantines[order.request_id] = release
                report.quarantined[order.request_id] += 1
        for request_id in [name for name, it in self._quarantines.items() if it.done()]:
            del self._quarantines[request_id]
            report.lifted[request_id] += 1
        return loaded

    def _end(self, order: Load, outcome: Outcome | None, loaded: Loaded, report: Report) -> None:
        self._stats.record("load" if order.remote else "restore", outcome)
        self.forget(order.transfer_id)
        loaded.ended.add(order.request_id)
        if outcome is not None and outcome.cause is None:
            return
        if outcome is not None:
            logger.warning("Request %s was not fully loaded: %s", order.request_id, outcome.reason)
        group, tokens = self._only_group, order.extent.tokens
        usable = 0 if outcome is None else self._cache.tokens_in(outcome.usable_tokens)
        report.failed_loads[order.request_id] += 1
        # vLLM would recompute into the same blocks, so a quarantine makes it start afresh.
        if group is None or (outcome is not None and outcome.quarantined):
            loaded.failed.add(order.request_id)
        elif usable < len(tokens):
            table = order.extent.tables[group.index]
            loaded.invalid_blocks.update(table[(tokens.start + usable) // group.block_size :])
