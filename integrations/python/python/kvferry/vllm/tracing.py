"""Sends the engine's spans where vLLM sends its own."""

import contextlib
import os
from collections.abc import Callable, Iterator

from vllm.logger import init_logger

from .._native import Engine
from ..errors import ConfigError

logger = init_logger("vllm.kvferry")

_ENDPOINT, _PROTOCOL = "OTEL_EXPORTER_OTLP_TRACES_ENDPOINT", "OTEL_EXPORTER_OTLP_TRACES_PROTOCOL"


def start_traced(start: Callable[[], Engine], endpoint: str | None) -> Engine:
    """`endpoint` is vLLM's `--otlp-traces-endpoint`."""
    variables = {}
    if endpoint and os.environ.get(_PROTOCOL, "grpc") == "grpc":
        # vLLM defaults to gRPC, always without TLS, and takes any scheme or none.
        variables = {_PROTOCOL: "grpc", _ENDPOINT: f"http://{endpoint.rpartition('://')[2]}"}
    elif endpoint:
        variables = {_ENDPOINT: endpoint}
    try:
        with _environment(variables):
            return start()
    except ConfigError as error:
        # If telemetry was not the cause, this raises the same error.
        with _environment({"OTEL_SDK_DISABLED": "true"}):
            engine = start()
        logger.warning("kvferry exports no telemetry: %s", error)
        return engine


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
