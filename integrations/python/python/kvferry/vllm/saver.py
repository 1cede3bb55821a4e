"""The store's part in a worker: saving prefixes, clearing, and reporting what it holds."""

from vllm.logger import init_logger

from .._native import Engine, Request, SlotRelease
from ..errors import KvferryError
from ..transfer_set import TransferSet
from .cache import Cache
from .orders import Change, Report, Save
from .stats import TransferStats

logger = init_logger("vllm.kvferry")

# A request that waits for its prefix goes before one that has been computed.
_PRIORITY = -1


class Saver:
    def __init__(
        self, engine: Engine, cache: Cache, stats: TransferStats, stage: int | None, timeout: float
    ) -> None:
        """`stage` is `None` unless this rank speaks for its pipeline stage."""
        self._engine, self._cache, self._stats = engine, cache, stats
        self._stage, self._timeout = stage, timeout
        self._events = None if stage is None else engine.store_events()
        self._changes: list[Change] = []
        self._due: list[Save] = []
        self._saves: TransferSet[None] = TransferSet()
        # Every save that was ordered has an entry until it is reported. One that never started has
        # `None`.
        self._releases: dict[str, SlotRelease | None] = {}

    def save(self, order: Save) -> None:
        self._due.append(order)

    def clear(self) -> None:
        self._releases |= {order.name: None for order in self._due}
        self._due.clear()
        try:
            self._engine.clear_store()
        except KvferryError as error:
            logger.error("The store is cleared, but a restart may find its blocks: %s", error)
        if self._stage is not None:
            self._changes = [*self.take_changes(), Change(self._stage, "reset")]

    def end_step(self) -> None:
        """The step's forward pass has written the blocks."""
        for order in self._due:
            self._releases[order.name] = None
            try:
                request = Request(f"save {order.name}", timeout=self._timeout, priority=_PRIORITY)
                transfer = self._engine.deposit(request, self._cache.blocks(order.extent))
                self._releases[order.name] = transfer.release()
                self._saves.add(None, transfer)
            except KvferryError as error:
                logger.warning_once("A prefix cannot be saved: %s", str(error))
                self._stats.record("save", None)
        self._due.clear()

    def add_to(self, report: Report, timeout: float) -> None:
        """Waits up to `timeout` for a save to end."""
        for _, outcome in self._saves.wait(timeout):
            self._stats.record("save", outcome)
            if outcome.cause is not None:
                logger.warning_once("A prefix was not fully saved: %s", outcome.reason)
        for name in [name for name, it in self._releases.items() if it is None or it.done()]:
            del self._releases[name]
            report.ended_saves[name] += 1
        report.changes += self.take_changes()

    def take_changes(self) -> list[Change]:
        changes, self._changes = self._changes, []
        if self._events is not None and self._stage is not None:
            for it in self._events.wait(0).events:
                tier, key, is_checkpoint = it.tier or "", it.key or b"", it.checkpoint is not None
                changes.append(Change(self._stage, it.change, tier, key, it.parent, is_checkpoint))
        return changes
