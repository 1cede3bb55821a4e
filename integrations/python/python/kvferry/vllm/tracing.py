"""Sends the engine's spans where vLLM sends its own."""

import contextlib
import os
from collections.abc import Callable, Iterator

from .._native import Engine

_ENDPOINT, _PROTOCOL = "OTEL_EXPORTER_OTLP_TRACES_ENDPOINT", "OTEL_EXPORTER_OTLP_TRACES_PROTOCOL"


def start_traced(start: Callable[[], Engine], endpoint: str | None) -> Engine:
    """`endpoint` is vLLM's `--otlp-traces-endpoint`."""
    variables = {}
    if endpoint and os.environ.get(_PROTOCOL, "grpc") == "grpc":
        # vLLM defaults to gRPC, always without TLS, and takes any scheme or none.
        variables = {_PROTOCOL: "grpc", _ENDPOINT: f"http://{endpoint.rpartition('://')[2]}"}
    elif endpoint:
        variables = {_ENDPOINT: endpoint}
    with _environment(variables):
        return start()


@contextlib.contextmanager
def _environment(variables: dict[str, str]) -> Iterator[None]:
    earlier = {name: os.environ[name] for name in variables if name in os.environ}
    os.environ.update(variables)
    try:
        yield
    finally:
        for name in variables:
            del os.environ[name]
        os.environ.update(earlier)
