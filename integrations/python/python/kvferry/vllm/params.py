"""The `kv_transfer_params` that prefill gives and decode takes. An HTTP client can set them."""

import ipaddress
import re
from collections.abc import Mapping
from typing import Annotated, Any

import pydantic

from .orders import BlockTables, Remote, WorkerAddress
from .settings import Host, Settings

MAX_RANKS = 1024

# kvferry takes 1,024 bytes of UTF-8.
TransferId = Annotated[str, pydantic.Field(strict=True, min_length=1, max_length=256)]


class BadParams(ValueError):
    """The fields cannot be used. The text says why, and repeats only a host that was checked."""


class _ForPrefill(pydantic.BaseModel):
    transfer_id: TransferId | None = None


class _ForDecode(_ForPrefill):
    remote_request_id: TransferId | None = None
    kvferry_sources: Annotated[
        list[Annotated[str, pydantic.Field(pattern=r"^[0-9a-zA-Z_.:\[\]-]{1,254}:[0-9]{1,5}$")]],
        pydantic.Field(min_length=1, max_length=MAX_RANKS, fail_fast=True),
    ]
    kvferry_block_tokens: Annotated[int, pydantic.Field(strict=True, ge=1, le=1 << 20)]


def _problem(error: pydantic.ValidationError) -> BadParams:
    first = error.errors()[0]
    return BadParams(f"`{first['loc'][0]}`: {first['msg']}")


def _split(address: str) -> tuple[Host, int]:
    host, _, port = address.rpartition(":")
    is_name = re.fullmatch(r"[\w.-]*[a-zA-Z][\w.-]*", host)
    return host if is_name else ipaddress.ip_address(host.strip("[]")), int(port)


def shared_transfer_id(params: Mapping[str, Any]) -> str | None:
    """The id that a proxy has given to both sides, so that decode can ask before prefill ends."""
    try:
        fields: _ForPrefill = _ForPrefill.model_validate(params)
    except pydantic.ValidationError as error:
        raise _problem(error) from None
    return fields.transfer_id


def read_remote(params: Mapping[str, Any], settings: Settings) -> Remote:
    try:
        fields = _ForDecode.model_validate(params)
        hosts = [_split(source)[0] for source in fields.kvferry_sources]
    except pydantic.ValidationError as error:
        raise BadParams(f"{_problem(error)}; prefill must use KvferryConnector too") from None
    except ValueError:
        raise BadParams("`kvferry_sources` must hold hosts with ports") from None
    for host in hosts:
        if not settings.allows(host):
            raise BadParams(f"decode may not dial {host}; add it to `allowed_hosts`")
    transfer_id = fields.transfer_id or fields.remote_request_id
    if transfer_id is None:
        raise BadParams("there is neither a `remote_request_id` nor a `transfer_id`")
    return Remote(transfer_id, fields.kvferry_sources, fields.kvferry_block_tokens)


def describe_server(
    engine_id: str, workers: Mapping[tuple[int, int], WorkerAddress]
) -> dict[str, Any]:
    """The fields that are the same for every request. `workers` is by PP rank and TP rank."""
    ranks = [workers[key] for key in sorted(workers)]
    host, port = _split(ranks[0].address)
    last_stage, last_shard = max(workers)
    return {
        "do_remote_prefill": True,
        "do_remote_decode": False,
        "remote_engine_id": engine_id,
        "remote_host": str(host),
        "remote_port": port,
        "tp_size": last_shard + 1,
        "pp_size": last_stage + 1,
        "kvferry_sources": [rank.address for rank in ranks],
        "kvferry_block_tokens": ranks[0].block_tokens,
    }


def describe_offer(transfer_id: str, tokens: int, tables: BlockTables) -> dict[str, Any]:
    return {
        "remote_request_id": transfer_id,
        "remote_num_tokens": tokens,
        "remote_block_ids": tables,
    }
