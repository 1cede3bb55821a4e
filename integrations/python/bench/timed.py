"""Both connectors, with the same stopwatches around them. They append to the file `TIMES`."""

import functools
import json
import os
import time
from collections.abc import Callable
from typing import Any

from kvferry.vllm import KvferryConnector
from vllm.distributed.kv_transfer.kv_connector.v1.nixl import NixlConnector

HOOKS = """on_new_request get_num_new_matched_tokens update_state_after_alloc build_connector_meta
    update_connector_output request_finished_all_groups take_events has_pending_push_work
    handle_preemptions bind_connector_metadata start_load_kv wait_for_layer_load save_kv_layer
    finish_forward wait_for_save get_transfer_results get_block_ids_with_load_errors
    get_kv_connector_stats build_connector_worker_meta clear_connector_metadata""".split()  # noqa: SIM905


class Stopwatch:
    """Decode's scheduler and its worker share a process, and so this."""

    def __init__(self) -> None:
        self.scheduled: dict[str, float] = {}
        self.in_hooks, self.computes, self.depth = 0.0, False, 0

    def write(self, kind: str, seconds: float) -> None:
        with open(os.environ["TIMES"], "a") as file:
            print(json.dumps([kind, seconds]), file=file)

    def note(self, hook: str, arguments: tuple[Any, ...], now: float) -> None:
        if hook == "update_state_after_alloc" and arguments[2]:
            self.scheduled[arguments[0].request_id] = now
        elif hook == "update_connector_output":
            for request_id in arguments[0].finished_recving or ():
                self.write("load", now - self.scheduled.pop(request_id))
        elif hook == "build_connector_meta":
            if self.computes:
                self.write("step", self.in_hooks)
            self.in_hooks, self.computes = 0.0, arguments[0].total_num_scheduled_tokens > 0

    def around(self, hook: str, method: Callable[..., Any]) -> Callable[..., Any]:
        @functools.wraps(method)
        def timed(connector: object, *arguments: Any, **options: Any) -> Any:
            if self.depth:
                return method(connector, *arguments, **options)
            self.note(hook, arguments, time.perf_counter())
            self.depth, started = 1, time.perf_counter()
            try:
                return method(connector, *arguments, **options)
            finally:
                self.depth, self.in_hooks = 0, self.in_hooks + time.perf_counter() - started

        return timed


def timed(base: type) -> type:
    stopwatch = Stopwatch()
    hooks = {hook: stopwatch.around(hook, getattr(base, hook)) for hook in HOOKS}
    return type(f"Timed{base.__name__}", (base,), hooks)


Nixl, Kvferry = timed(NixlConnector), timed(KvferryConnector)
