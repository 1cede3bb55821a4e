"""The scheduler's choice of the prefixes to save, and its holds on their blocks meanwhile."""

import itertools

from vllm.v1.core.block_pool import BlockPool
from vllm.v1.core.sched.output import SchedulerOutput
from vllm.v1.request import Request, RequestStatus

from .groups import Group
from .holds import Holds
from .kv_events import KvEvents
from .orders import BlockTables, Extent, Order, Report, Save
from .store_keys import StoreKeys

# With more than these under way, the store is slower than the model, and a prefix goes unsaved.
_MOST_AT_ONCE = 256
_COMPUTED = (RequestStatus.FINISHED_LENGTH_CAPPED, RequestStatus.FINISHED_STOPPED)


class Saves:
    def __init__(
        self,
        groups: list[Group],
        pool: BlockPool,
        keys: StoreKeys,
        events: KvEvents | None,
        workers: int,
        orders: list[Order],
    ) -> None:
        self._groups, self._keys, self._events = groups, keys, events
        self._workers, self._orders = workers, orders
        self._state_groups = {group.index for group in groups if group.is_state}
        self._is_paged = all(group.is_paged for group in groups)
        self._names = map(str, itertools.count())
        self._running: dict[str, list[bytes]] = {}
        self._holds = Holds(pool)

    def __bool__(self) -> bool:
        return bool(self._running)

    def step(self, request: Request, branch: int, output: SchedulerOutput) -> None:
        """Saves what this step completes. At `branch`, the prompt parts from a stored one."""
        state, start = output.kv_connector_block_state, request.num_computed_tokens
        if start >= request.num_prompt_tokens and not self._state_groups:
            return
        end = start + output.num_scheduled_tokens.get(request.request_id, 0)
        states: dict[int, dict[int, int]] = {}
        if self._state_groups:
            for group, block, boundary in state.boundary_state_offloads.get(request.request_id, ()):
                states.setdefault(boundary, {})[group] = block
            whole = (it for it, blocks in states.items() if blocks.keys() == self._state_groups)
            boundaries = {it for it in whole if start <= it <= min(end, request.num_prompt_tokens)}
        elif self._is_paged:
            is_last_step = end >= request.num_prompt_tokens
            boundaries = {
                self._keys.last_boundary(request, request.num_prompt_tokens * is_last_step)
            }
        else:
            # The same prompt, sent again, must still compute its last token.
            last = self._keys.last_boundary(request, request.num_prompt_tokens - 1)
            boundaries = {it for it in (branch, last) if start < it <= end}
        for boundary in sorted(boundaries):
            if boundary == self._keys.last_boundary(request, boundary):
                tables = list(state.get_block_ids(request.request_id))
                for group, block in states.get(boundary, {}).items():
                    tables[group] = [block]
                self._save(request, boundary, tables)

    def finish(self, request: Request, tables: BlockTables) -> None:
        """Saves the answer too, since the next turn of a conversation repeats it."""
        computed = request.num_computed_tokens - request.num_in_flight_tokens
        end = self._keys.last_boundary(request, min(computed, request.num_tokens - 1))
        if self._is_paged and request.status in _COMPUTED and end > request.num_prompt_tokens:
            self._save(request, end, tables)

    def take_report(self, report: Report) -> None:
        for name, workers in report.ended_saves.items():
            self._release(name, workers)

    def drop_unsent(self) -> None:
        """vLLM can reset its own cache only when no block is held."""
        for order in [it for it in self._orders if isinstance(it, Save)]:
            self._orders.remove(order)
            self._release(order.name, self._workers)

    def _release(self, name: str, workers: int) -> None:
        self._holds.release(name, workers)
        if name not in self._holds:
            keys = self._running.pop(name)
            if self._events is not None:
                self._events.forget_unstored(keys)

    def _save(self, request: Request, end: int, tables: BlockTables) -> None:
        if end == 0 or len(self._running) >= _MOST_AT_ONCE:
            return
        name, tokens, blocks = next(self._names), range(end), list[int]()
        keys = self._running[name] = self._keys.of(request, tokens)
        for group in self._groups:
            first, table = group.first_token(tokens) // group.block_size, tables[group.index]
            blocks += table if group.is_state else table[first : end // group.block_size]
        self._holds.add(name, blocks, self._workers)
        if self._events is not None:
            self._events.describe(request, keys)
        self._orders.append(Save(name, Extent(keys, tokens, tables)))
