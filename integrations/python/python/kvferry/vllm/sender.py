"""Prefill's part in a worker: offers and streams."""

from collections import Counter
from dataclasses import dataclass

from vllm.logger import init_logger

from .._native import Engine, OfferStream, SlotRelease
from ..errors import KvferryError
from ..transfer_set import TransferSet
from .cache import Cache
from .orders import Grow, Offer
from .stats import TransferStats

logger = init_logger("vllm.kvferry")


@dataclass
class _Stream:
    offer: OfferStream
    rows: int
    """The rows that are written once this step's forward pass has passed a layer."""


class Sender:
    def __init__(self, engine: Engine, cache: Cache, stats: TransferStats) -> None:
        self._engine, self._cache, self._stats = engine, cache, stats
        self._offers: TransferSet[Offer] = TransferSet()
        self._refused: set[str] = set()
        self._streams: dict[str, _Stream] = {}
        self._growing: list[str] = []
        # Every stream that was ordered has an entry until it is reported. One that never started
        # has `None`.
        self._releases: dict[str, SlotRelease | None] = {}

    def offer(self, order: Offer) -> None:
        stream = self._streams.get(order.request_id)
        try:
            blocks = self._cache.blocks(order.extent)
            if stream is None:
                transfer = self._engine.offer(order.transfer_id, blocks)
            else:
                stream.offer.extend(blocks)
                transfer = self._streams.pop(order.request_id).offer.finish()
            self._offers.add(order, transfer)
        except KvferryError as error:
            self._give_up(order, error)
            self._stats.record("send", None)
            self._refused.add(order.request_id)

    def grow(self, order: Grow) -> None:
        request_id, rows = order.request_id, self._cache.rows_before(order.extent.tokens.stop)
        if order.is_first:
            self._releases[request_id] = None
        elif request_id not in self._streams:
            return
        try:
            blocks = self._cache.blocks(order.extent, paged_only=True)
            if order.is_first:
                offer = self._engine.stream(order.transfer_id, blocks)
                self._streams[request_id] = _Stream(offer, rows)
                self._releases[request_id] = offer.release()
            else:
                self._streams[request_id].offer.extend(blocks)
                self._streams[request_id].rows = rows
                self._engine.renew(order.transfer_id)
            self._growing.append(request_id)
        except KvferryError as error:
            self._give_up(order, error)

    def cancel_stream(self, request_id: str) -> None:
        stream = self._streams.pop(request_id, None)
        if stream is not None:
            stream.offer.cancel()

    def layers_written(self, layers: range) -> None:
        if not self._growing:
            return
        event = self._cache.event()
        for request_id in self._growing:
            stream = self._streams[request_id]
            stream.offer.ready(layers, stream.rows, after=event)

    def end_step(self) -> None:
        """A CUDA graph skips the layers' hooks, so this marks all of them again."""
        if self._growing:
            self.layers_written(self._engine.layers)
            self._growing.clear()

    def take_sent(self, timeout: float) -> set[str]:
        """Waits up to `timeout` for an offer to end."""
        sent, self._refused = self._refused, set()
        for order, outcome in self._offers.wait(timeout):
            self._stats.record("send", outcome)
            sent.add(order.request_id)
            if outcome.cause not in (None, "aborted"):
                logger.warning("Request %s was not sent: %s", order.request_id, outcome.reason)
                # A decode that asks later is refused at once, and does not wait for an offer.
                self._engine.abort(order.transfer_id)
        return sent

    def take_ended_streams(self) -> Counter[str]:
        ended = Counter(name for name, it in self._releases.items() if it is None or it.done())
        for request_id in ended:
            del self._releases[request_id]
        return ended

    def _give_up(self, order: Offer | Grow, error: KvferryError) -> None:
        logger.error("Request %s cannot be offered: %s", order.request_id, error)
        self.cancel_stream(order.request_id)
        self._engine.abort(order.transfer_id)
