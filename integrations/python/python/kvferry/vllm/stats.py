"""Transfer statistics, for vLLM's log and its `/metrics`."""

from dataclasses import dataclass
from statistics import fmean
from typing import Any, Self

from prometheus_client import Counter, Histogram
from vllm.config import VllmConfig
from vllm.distributed.kv_transfer.kv_connector.v1.metrics import (
    KVConnectorPromMetrics,
    KVConnectorStats,
)

from ..results import Outcome

_BUCKETS = (0.001, 0.0025, 0.005, 0.01, 0.025, 0.05, 0.1, 0.25, 0.5, 1, 2.5, 5, 10, 30)


@dataclass
class TransferStats(KVConnectorStats):
    """`data` has each rank's transfers by direction: result, bytes, seconds and time moving."""

    def record(self, direction: str, outcome: Outcome | None) -> None:
        """`None` is a transfer that the engine refused to start."""
        row: list[str | float] = ["refused", 0, 0.0, 0.0]
        if outcome is not None:
            result = outcome.cause or "success"
            row = [result, outcome.bytes, outcome.seconds, outcome.moving_seconds]
        self.data.setdefault(direction, []).append(row)

    def reset(self) -> None:
        self.data.clear()

    def is_empty(self) -> bool:
        return not self.data

    def aggregate(self, other: Self) -> Self:
        for direction, rows in other.data.items():
            self.data[direction] = self.data.get(direction, []) + rows
        return self

    def reduce(self) -> dict[str, int | float]:
        summary: dict[str, int | float] = {}
        for direction, rows in self.data.items():
            results, sizes, seconds, moving = zip(*rows, strict=True)
            for result in sorted(set(results)):
                summary[f"{direction}s ({result})"] = results.count(result)
            summary[f"{direction} MiB"] = round(sum(sizes) / 2**20, 1)
            if direction == "load":
                summary["mean load ms"] = round(1e3 * fmean(seconds), 2)
            if sum(moving):
                summary[f"{direction} GB/s"] = round(sum(sizes) / sum(moving) / 1e9, 2)
        return summary


class TransferMetrics(KVConnectorPromMetrics):
    def __init__(
        self,
        vllm_config: VllmConfig,
        metric_types: dict[Any, Any],
        labels: list[str],
        values_by_engine: dict[int, list[object]],
    ) -> None:
        super().__init__(vllm_config, metric_types, labels, values_by_engine)
        self._transfers = metric_types[Counter](
            name="vllm:kvferry_transfers",
            documentation="Each rank's loads, sends, saves and restores, by how they ended.",
            labelnames=[*labels, "direction", "result"],
        )
        self._bytes = metric_types[Counter](
            name="vllm:kvferry_bytes",
            documentation="Bytes that were loaded, sent, saved or restored.",
            labelnames=[*labels, "direction"],
        )
        self._seconds = metric_types[Histogram](
            name="vllm:kvferry_load_seconds",
            documentation="The time from the start of a rank's load to its success.",
            labelnames=labels,
            buckets=_BUCKETS,
        )

    def observe(self, transfer_stats_data: dict[str, Any], engine_idx: int = 0) -> None:
        engine = self.per_engine_labelvalues[engine_idx]
        for direction, rows in transfer_stats_data.items():
            for result, size, seconds, _ in rows:
                self._transfers.labels(*engine, direction, result).inc()
                self._bytes.labels(*engine, direction).inc(size)
                if (direction, result) == ("load", "success"):
                    self._seconds.labels(*engine).observe(seconds)
