"""Describes a worker's cache as a kvferry model and its tensors, from vLLM's own config."""

import hashlib
import math
from collections import defaultdict
from dataclasses import dataclass
from typing import Any, TypedDict

import torch
from vllm.config import VllmConfig
from vllm.distributed.parallel_state import get_pp_group
from vllm.utils.math_utils import cdiv
from vllm.v1.kv_cache_interface import AttentionSpec, KVCacheConfig

from ..errors import ModelError
from .groups import Group, transferred_groups
from .model_spec import ComponentSpec, ModelSpec
from .pages import PartShape, Planes, attention_planes, state_planes, whole_pages


class Split(TypedDict):
    """How the server's ranks divide its cache, as the arguments of `Engine`."""

    tp: int
    pp: int
    cp: int
    interleave: int
    stage_layers: list[int]


@dataclass(frozen=True)
class Description:
    model: ModelSpec
    split: Split
    tensors: dict[tuple[str, int, str], torch.Tensor]
    groups: dict[str, Group]
    """The group of each component that this worker holds."""
    layers: dict[str, int]
    """The model's number for each layer that this worker holds."""
    block_rows: int
    row_tokens: int
    """A row is one token, or a whole page where the order within pages is unknown."""

    @property
    def key_rows(self) -> int:
        """The rows that a block spans, over all the context ranks."""
        return self.block_rows * self.split["cp"]

    def store_layout(self) -> str:
        """The order of heads and tokens that the pages have, in which copies are fastest."""
        pages = (view for view in self.tensors.values() if view.shape[1] > 1 and view.shape[2] > 1)
        return "hnd" if any(view.stride(1) > view.stride(2) for view in pages) else "nhd"


def describe(
    vllm_config: VllmConfig, config: KVCacheConfig, caches: dict[str, torch.Tensor]
) -> Description:
    """Every worker must call this at the same time, since pipeline stages compare their layers."""
    groups = _groups_by_layer(vllm_config, config)
    planes, block_rows, row_tokens, pages = _find_planes(vllm_config, config, caches, groups)
    stages = _of_every_stage([(name, groups[name], tuple(planes[name])) for name in groups])
    everything = [layer for stage in stages for layer in stage]

    kinds: dict[tuple[Group, tuple[PartShape, ...]], list[int]] = defaultdict(list)
    for number, (_, group, parts) in enumerate(everything):
        kinds[group, parts].append(number)
    components, tensors, held = [], {}, {}
    for index, ((group, parts), numbers) in enumerate(kinds.items()):
        component = f"cache {index} of group {group.index}"
        window, state_rows = _window_rows(group, row_tokens), 1 if group.is_state else None
        components.append(ComponentSpec(component, numbers, parts, window, state_rows))
        for number in numbers:
            for part, view in planes.get(everything[number][0], {}).items():
                tensors[component, number, part.name] = view
                held[component] = group

    names = [name for name, _, _ in everything]
    served = str(vllm_config.model_config.served_model_name)
    revision = _revision(vllm_config, names, pages)
    name = served.encode()[-200:].decode(errors="ignore")
    model = ModelSpec(name, len(names), components, revision)
    layers = {name: number for number, name in enumerate(names) if name in groups}
    split = _split(vllm_config, [len(stage) for stage in stages], row_tokens)
    return Description(model, split, tensors, held, layers, block_rows, row_tokens)


def _split(vllm_config: VllmConfig, stage_layers: list[int], row_tokens: int) -> Split:
    """vLLM's context ranks are neighbours among its tensor ranks, so ranks keep their numbers."""
    parallel = vllm_config.parallel_config
    cp, tokens = parallel.decode_context_parallel_size, parallel.cp_kv_cache_interleave_size
    if cp > 1 and tokens % row_tokens:
        raise ModelError(
            "with this attention back end, kvferry moves only whole pages; pass "
            f"--cp-kv-cache-interleave-size {row_tokens}"
        )
    return Split(
        tp=parallel.tensor_parallel_size // cp,
        pp=parallel.pipeline_parallel_size,
        cp=cp,
        interleave=max(1, tokens // row_tokens),
        stage_layers=stage_layers,
    )


def _groups_by_layer(vllm_config: VllmConfig, config: KVCacheConfig) -> dict[str, Group]:
    """This worker's layers that have pages of their own, in the order in which they were built."""
    with_pages = {name for tensor in config.kv_cache_tensors for name in tensor.layers}
    groups = {
        name: group
        for group in transferred_groups(vllm_config, config)
        for name in config.kv_cache_groups[group.index].layer_names
        if name in with_pages
    }
    built = list(vllm_config.compilation_config.static_forward_context)
    return {name: groups[name] for name in sorted(groups, key=built.index)}


def _find_planes(
    vllm_config: VllmConfig,
    config: KVCacheConfig,
    caches: dict[str, torch.Tensor],
    groups: dict[str, Group],
) -> tuple[dict[str, Planes], int, int, str]:
    """Also returns the rows in a slot, the tokens in a row, and what a peer's pages must match."""
    modules = vllm_config.compilation_config.static_forward_context
    planes, attention, shards = {}, {}, {}
    paging = [group for group in transferred_groups(vllm_config, config) if not group.is_state]
    for name, group in groups.items():
        spec = config.kv_cache_groups[group.index].kv_cache_specs[name]
        if group.is_state:
            planes[name] = state_planes(caches[name], spec, vllm_config)
        else:
            shards[name] = _distinct_shards(spec, group, vllm_config, len(paging) == 1)
            heads = int(spec.num_kv_heads) * shards[name]
            attention[name] = attention_planes(caches[name], spec, modules[name], heads)
    own = [
        (known is not None, caches[name].shape[2], modules[name].get_attn_backend().get_name())
        for name, known in attention.items()
    ]
    layers = [layer for stage in _of_every_stage(own) for layer in stage]
    if all(is_known for is_known, _, _ in layers):
        rows = (
            math.gcd(*(tokens for _, tokens, _ in layers)) or config.kv_cache_groups[0].block_size
        )
        for name, known in attention.items():
            planes[name] = {part: _cut(name, view, rows) for part, view in (known or {}).items()}
        return planes, rows, 1, ""

    page_tokens = {it.block_size // it.cp for it in paging}
    if len(page_tokens) > 1 or len({it.window for it in paging} - {None}) > 1:
        raise ModelError(
            "with this attention back end, kvferry moves only whole pages, and needs one block "
            "size and one window for all layers; choose another with --attention-backend"
        )
    for name in attention:
        planes[name] = whole_pages(name, caches[name], config.num_blocks, shards[name])
    backends = "+".join(sorted({f"{backend}/{tokens}" for _, tokens, backend in layers}))
    orders = "".join({getattr(modules[name], "isa", "") for name in attention})
    pages = f"whole pages of {backends} {config.kv_cache_layout} {orders}"
    return planes, 1, page_tokens.pop(), pages


def _cut(name: str, view: torch.Tensor, rows: int) -> torch.Tensor:
    """Cuts a layer's blocks into slots of `rows` tokens."""
    if view.shape[2] == rows:
        return view
    if view.stride(0) != view.shape[2] * view.stride(2):
        raise ModelError(
            f"`{name}` has larger blocks than other layers, which needs VLLM_KV_CACHE_LAYOUT=LBNHC"
        )
    return view.transpose(1, 2).view(-1, rows, view.shape[1], view.shape[3]).transpose(1, 2)


def _distinct_shards(
    spec: AttentionSpec, group: Group, vllm_config: VllmConfig, is_only_kind: bool
) -> int:
    """Copies of a head that are not known to be copies count as heads, which needs an equal TP."""
    shards: int = vllm_config.parallel_config.tensor_parallel_size // group.cp
    if spec.max_tp_shards is not None:
        shards = min(shards, spec.max_tp_shards)
    elif spec.num_kv_heads == 1 and is_only_kind and vllm_config.speculative_config is None:
        # The config's count is that of every layer only if they are all of one kind.
        shards = min(shards, vllm_config.model_config.get_total_num_kv_heads())
    return shards


def _window_rows(group: Group, row_tokens: int) -> int | None:
    if group.window is None or row_tokens == 1:
        return group.window
    return int(cdiv(group.window, row_tokens)) + 1


def _revision(vllm_config: VllmConfig, layers: list[str], pages: str) -> str:
    """What two servers must share, besides their model's name and their caches' shapes."""
    model, names = vllm_config.model_config, hashlib.sha256(" ".join(layers).encode()).hexdigest()
    weights = f"weights {model.revision} {model.quantization}"
    return f"{weights}, cache {vllm_config.cache_config.cache_dtype}, layers {names[:8]} {pages}"


def _of_every_stage(own: list[Any]) -> list[list[Any]]:
    pipeline = get_pp_group()
    stages = [own] * pipeline.world_size
    if pipeline.world_size > 1:
        torch.distributed.all_gather_object(stages, own, group=pipeline.cpu_group)
    return stages
