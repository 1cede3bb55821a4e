"""The scheduler's record of running loads, and of the blocks that they have left unfit for use."""

from collections.abc import Iterable
from dataclasses import dataclass, field

from vllm.v1.core.block_pool import BlockPool
from vllm.v1.request import Request, RequestStatus

from .groups import Group
from .holds import Holds
from .orders import Abort, Extent, Load, Order, Remote, Report, restore_id


@dataclass
class _Load:
    request: Request
    remote: Remote | None
    has_failed: bool = False
    blocks: list[int] = field(default_factory=list)
    """The blocks that the load writes to."""
    partial_blocks: set[int] = field(default_factory=set)
    """A window's first block lacks the tokens that have left the window."""


class Loads:
    def __init__(self, groups: list[Group], pool: BlockPool, orders: list[Order]) -> None:
        self._groups = groups
        self._pool = pool
        self._orders = orders
        self._loading: dict[str, _Load] = {}
        self._partial: list[_Load] = []
        self._quarantines = Holds(pool)

    def start(self, request: Request, remote: Remote | None, extent: Extent) -> None:
        """With no `remote`, the load is from the store and the directory's holders."""
        load = self._loading[request.request_id] = _Load(request, remote)
        for group in self._groups:
            first, rest = divmod(group.first_token(extent.tokens), group.block_size)
            load.blocks += extent.tables[group.index][first:]
            if rest and group.window is not None:
                load.partial_blocks.add(extent.tables[group.index][first])
        headers = request.trace_headers or {}
        trace = headers.get("traceparent"), headers.get("tracestate")
        self._orders.append(Load(request.request_id, remote, extent, *trace))

    def evict_partial_blocks(self) -> bool:
        """vLLM caches every loaded block as whole when it takes the request up again."""
        if not self._partial:
            return False
        waits = RequestStatus.WAITING_FOR_REMOTE_KVS
        cached = [load for load in self._partial if load.request.status != waits]
        self._partial = [load for load in self._partial if load.request.status == waits]
        for load in cached:
            self._pool.evict_blocks(load.partial_blocks)
        return bool(cached)

    def finish(self, request: Request) -> None:
        load = self._loading.get(request.request_id)
        if load is not None:
            name = load.remote.transfer_id if load.remote else restore_id(request.request_id)
            self._orders.append(Abort(name))

    def take_report(self, report: Report) -> None:
        for request_id in report.failed_loads:
            self._loading[request_id].has_failed = True
        for request_id, workers in report.quarantined.items():
            self._quarantines.add(request_id, self._loading[request_id].blocks, workers)
        for request_id, workers in report.lifted.items():
            self._quarantines.release(request_id, workers)

    def loaded(self, request_ids: Iterable[str]) -> None:
        """Every worker has ended these loads."""
        for request_id in request_ids:
            load = self._loading.pop(request_id, None)
            if load is None:
                continue
            if load.has_failed and load.remote is not None:
                self._orders.append(Abort(load.remote.transfer_id))
            elif not load.has_failed and load.partial_blocks:
                self._partial.append(load)
