"""Decode's part in the scheduler: what to load, and when to tell prefill that nothing will be."""

from dataclasses import dataclass

from cachetools import TTLCache
from vllm.logger import init_logger
from vllm.v1.core.kv_cache_manager import KVCacheBlocks
from vllm.v1.request import Request

from .loads import Loads
from .orders import Abort, Expect, Extent, Order, Remote
from .params import BadParams, read_remote
from .prompt import Prompt, PromptRules
from .settings import Settings

logger = init_logger("vllm.kvferry")

_REMEMBERED_IDS = 65_536


@dataclass
class _Decode:
    prompt: Prompt
    remote: Remote
    local_tokens: int = 0


class DecodeScheduler:
    def __init__(
        self, rules: PromptRules, loads: Loads, settings: Settings, orders: list[Order]
    ) -> None:
        self._rules = rules
        self._loads = loads
        self._settings = settings
        self._orders = orders
        self._waiting: dict[str, _Decode] = {}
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
            self._waiting[request.request_id] = _Decode(prompt, remote)

    def has_offer_for(self, request: Request) -> bool:
        return request.request_id in self._waiting

    def tokens_to_load(self, request: Request, local_tokens: int) -> int:
        decode = self._waiting[request.request_id]
        decode.local_tokens = local_tokens
        return max(0, decode.prompt.tokens - local_tokens)

    def allocated(self, request: Request, blocks: KVCacheBlocks, tokens: int) -> None:
        decode = self._waiting.pop(request.request_id)
        if tokens == 0:
            self._orders.append(Abort(decode.remote.transfer_id))
            return
        wanted = range(decode.local_tokens, decode.local_tokens + tokens)
        extent = Extent(decode.prompt.digest, wanted, blocks.get_block_ids())
        self._loads.start(request, decode.remote, extent)

    def finish(self, request: Request) -> None:
        decode = self._waiting.pop(request.request_id, None)
        if decode is not None:
            self._orders.append(Abort(decode.remote.transfer_id))
