"""Decode's part in the scheduler: what to load, and when to tell prefill that nothing will be."""

from collections.abc import Iterable
from dataclasses import dataclass, field

from cachetools import TTLCache
from vllm.logger import init_logger
from vllm.v1.core.block_pool import BlockPool
from vllm.v1.core.kv_cache_manager import KVCacheBlocks
from vllm.v1.request import Request, RequestStatus

from .groups import Group
from .holds import Holds
from .orders import Abort, Expect, Extent, Load, Order, Remote, Report
from .params import BadParams, read_remote
from .prompt import Prompt, PromptRules
from .settings import Settings

logger = init_logger("vllm.kvferry")

_REMEMBERED_IDS = 65_536


@dataclass
class _Decode:
    request: Request
    prompt: Prompt
    remote: Remote
    local_tokens: int = 0
    has_failed: bool = False
    blocks: list[int] = field(default_factory=list)
    """The blocks that the load writes to."""
    partial_blocks: set[int] = field(default_factory=set)
    """A window's first block lacks the tokens that have left the window."""


class DecodeScheduler:
    def __init__(
        self,
        rules: PromptRules,
        groups: list[Group],
        pool: BlockPool,
        settings: Settings,
        orders: list[Order],
    ) -> None:
        self._rules = rules
        self._groups = groups
        self._pool = pool
        self._settings = settings
        self._orders = orders
        self._waiting: dict[str, _Decode] = {}
        self._loading: dict[str, _Decode] = {}
        self._partial: list[_Decode] = []
        self._quarantines = Holds(pool)
        # An offer serves one load, but retries and the samples of `n` repeat its id.
        self._seen: TTLCache[str, None] = TTLCache(_REMEMBERED_IDS, settings.load_timeout)

    def add(self, request: Request) -> None:
        try:
            remote = read_remote(request.kv_transfer_params, self._settings)
        except BadParams as problem:
            logger.warning("Request %s is computed here: %s", request.request_id, problem)
            return
        if remote.transfer_id in self._seen:
            return
        self._seen[remote.transfer_id] = None
        self._orders.append(Expect(remote))
        prompt = self._rules.read(request)
        if prompt is None:
            self._orders.append(Abort(remote.transfer_id))
        else:
            self._waiting[request.request_id] = _Decode(request, prompt, remote)

    def tokens_to_load(self, request: Request, local_tokens: int) -> int | None:
        """`None` asks vLLM to look the request up again, since its hit may have a partial block."""
        if self.evict_partial_blocks():
            return None
        decode = self._waiting.get(request.request_id)
        if decode is None:
            return 0
        decode.local_tokens = local_tokens
        return max(0, decode.prompt.tokens - local_tokens)

    def allocated(self, request: Request, blocks: KVCacheBlocks, tokens: int) -> None:
        self.evict_partial_blocks()
        decode = self._waiting.pop(request.request_id, None)
        if decode is None:
            return
        if tokens == 0:
            self._orders.append(Abort(decode.remote.transfer_id))
            return
        wanted = range(decode.local_tokens, decode.local_tokens + tokens)
        tables = blocks.get_block_ids()
        for group in self._groups:
            first, rest = divmod(group.first_token(wanted), group.block_size)
            decode.blocks += tables[group.index][first:]
            if rest and group.window is not None:
                decode.partial_blocks.add(tables[group.index][first])
        self._loading[request.request_id] = decode
        extent = Extent(decode.prompt.digest, wanted, tables)
        traceparent = (request.trace_headers or {}).get("traceparent")
        self._orders.append(Load(request.request_id, decode.remote, extent, traceparent))

    def evict_partial_blocks(self) -> bool:
        """vLLM caches every loaded block as whole when it takes the request up again."""
        if not self._partial:
            return False
        waits = RequestStatus.WAITING_FOR_REMOTE_KVS
        cached = [decode for decode in self._partial if decode.request.status != waits]
        self._partial = [decode for decode in self._partial if decode.request.status == waits]
        for decode in cached:
            self._pool.evict_blocks(decode.partial_blocks)
        return bool(cached)

    def finish(self, request: Request) -> None:
        decode = self._waiting.pop(request.request_id, None)
        decode = decode or self._loading.get(request.request_id)
        if decode is not None:
            self._orders.append(Abort(decode.remote.transfer_id))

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
            decode = self._loading.pop(request_id, None)
            if decode is not None and decode.has_failed:
                self._orders.append(Abort(decode.remote.transfer_id))
            elif decode is not None and decode.partial_blocks:
                self._partial.append(decode)
