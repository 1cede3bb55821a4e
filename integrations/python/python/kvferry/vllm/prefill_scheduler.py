"""Prefill's part in the scheduler: what to offer and to stream, and when."""

import uuid
from dataclasses import dataclass
from typing import Any

from vllm.logger import init_logger
from vllm.v1.core.block_pool import BlockPool
from vllm.v1.core.sched.output import SchedulerOutput
from vllm.v1.request import Request, RequestStatus

from .groups import Group
from .holds import Holds
from .orders import Abort, BlockTables, CancelStream, Extent, Grow, Offer, Order, Report
from .params import BadParams, describe_offer, shared_transfer_id
from .prompt import Prompt, PromptRules

logger = init_logger("vllm.kvferry")

_COMPUTED = (RequestStatus.FINISHED_LENGTH_CAPPED, RequestStatus.FINISHED_STOPPED)


@dataclass
class _Prefill:
    request: Request
    prompt: Prompt
    transfer_id: str
    streams: bool
    streamed_tokens: int = 0


class PrefillScheduler:
    def __init__(
        self,
        rules: PromptRules,
        groups: list[Group],
        pool: BlockPool,
        workers: int,
        orders: list[Order],
    ) -> None:
        self._rules = rules
        self._paged = [group.index for group in groups if group.is_paged]
        self._workers = workers
        self._orders = orders
        self._prefills: dict[str, _Prefill] = {}
        # Preemption frees a request's blocks at once, while its stream may still read them.
        self.streamed = Holds(pool)

    def add(self, request: Request) -> None:
        try:
            shared_id = shared_transfer_id(request.kv_transfer_params)
        except BadParams as problem:
            logger.warning("Request %s is not streamed: %s", request.request_id, problem)
            shared_id = None
        prompt = self._rules.read(request)
        if prompt is not None:
            self._rules.shorten(request, prompt)
            # A client chooses the request's id, which may be of any length.
            transfer_id = shared_id or f"{request.request_id[:200]}-{uuid.uuid4().hex}"
            streams = shared_id is not None and bool(self._paged)
            self._prefills[request.request_id] = _Prefill(request, prompt, transfer_id, streams)

    def step(self, output: SchedulerOutput) -> None:
        if not self._prefills:
            return
        for request_id in self.streamed:
            prefill = self._prefills.get(request_id)
            if prefill is not None and prefill.streams and prefill.request.num_preemptions:
                prefill.streams = False
                self._orders.append(CancelStream(request_id))
        for request_id, count in output.num_scheduled_tokens.items():
            prefill = self._prefills.get(request_id)
            if prefill is not None and prefill.streams:
                self._grow(prefill, count, output)

    def _grow(self, prefill: _Prefill, scheduled: int, output: SchedulerOutput) -> None:
        request_id = prefill.request.request_id
        tokens = min(prefill.request.num_computed_tokens + scheduled, prefill.prompt.tokens)
        is_new = prefill.streamed_tokens == 0
        if tokens > prefill.streamed_tokens and (is_new or request_id in self.streamed):
            prefill.streamed_tokens = tokens
            tables = output.kv_connector_block_state.get_block_ids(request_id)
            blocks = (block for group in self._paged for block in tables[group])
            self.streamed.add(request_id, blocks, self._workers if is_new else 0)
            extent = Extent(prefill.prompt.digest, range(tokens), tables)
            self._orders.append(Grow(request_id, prefill.transfer_id, extent, is_new))

    def will_free_blocks(self) -> bool:
        """Whether a preempted request still has blocks in its stream, which is being cancelled."""
        prefills = (self._prefills.get(request_id) for request_id in self.streamed)
        return any(prefill and prefill.request.num_preemptions for prefill in prefills)

    def finish(self, request: Request, tables: BlockTables) -> dict[str, Any] | None:
        """Returns the offer's fields, if there is one. vLLM must then keep the blocks."""
        prefill = self._prefills.pop(request.request_id, None)
        if prefill is None:
            return None
        tokens, computed = prefill.prompt.tokens, request.num_computed_tokens
        is_whole = computed == tokens if self._rules.has_state else computed >= tokens
        if request.status not in _COMPUTED or not is_whole:
            self._orders += [Abort(prefill.transfer_id), CancelStream(request.request_id)]
            return None
        extent = Extent(prefill.prompt.digest, range(tokens), tables)
        self._orders.append(Offer(request.request_id, prefill.transfer_id, extent))
        return describe_offer(prefill.transfer_id, tokens, tables)

    def take_report(self, report: Report) -> None:
        for request_id, workers in report.ended_streams.items():
            self.streamed.release(request_id, workers)
