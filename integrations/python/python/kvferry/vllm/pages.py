"""Where the heads and tokens lie in one layer's pages.

vLLM gives each layer a tensor of (blocks, heads, tokens, content). Some attention back ends order
a page otherwise, so its strides are trusted only for those that are known to follow them.
"""

import math
from dataclasses import dataclass
from typing import Any

import torch
from vllm.config import VllmConfig
from vllm.distributed.kv_transfer.kv_connector.v1.ssm_conv_transfer_utils import (
    derive_mamba_conv_split,
)
from vllm.model_executor.layers.mamba.mamba_utils import is_conv_state_dim_first
from vllm.utils.math_utils import round_up
from vllm.v1.attention.backends.registry import MambaAttentionBackendEnum
from vllm.v1.kv_cache_interface import AttentionSpec, MambaSpec, MLAAttentionSpec

from ..errors import ModelError

_ROW_BACKENDS = {"FLASH_ATTN", "FLASHINFER", "TRITON_ATTN", "FLEX_ATTENTION"}
_MLA_ROW_BACKENDS = {
    "CPU_MLA",
    "CUTLASS_MLA",
    "FLASH_ATTN_MLA",
    "FLASHINFER_MLA",
    "FLASHMLA",
    "TRITON_MLA",
}
_FLOATS = (torch.float32, torch.float16, torch.bfloat16)


@dataclass(frozen=True)
class PartShape:
    """The arguments of a `kvferry.Part`. Parts that are only bytes name their type instead."""

    name: str
    heads: int
    head_dim: int
    dtype: str = "int8"


Planes = dict[PartShape, torch.Tensor]
"""Each part's view, as `Engine.register` takes it."""


def attention_planes(
    cache: torch.Tensor, spec: AttentionSpec, layer: Any, heads: int
) -> Planes | None:
    """Returns `None` if the order within a page is unknown. `heads` counts all ranks'."""
    if spec.tokens_per_state != 1 or spec.num_head_slots or spec.state_content_bytes:
        return None
    backend = layer.get_attn_backend().get_name()
    if backend in (_MLA_ROW_BACKENDS if isinstance(spec, MLAAttentionSpec) else _ROW_BACKENDS):
        rows = cache.view(torch.uint8)
        return {PartShape(f"kv as {spec.dtype}", heads, rows.shape[3]): rows}
    if backend == "CPU_ATTN" and getattr(layer, "isa", None) == "vec" and spec.dtype in _FLOATS:
        # These kernels keep a head's keys as (head_dim, tokens), then its values the other way.
        dim, tokens = spec.head_size, cache.shape[2]
        keys, values = cache.view(*cache.shape[:2], 2, -1).unbind(2)
        k, v = (PartShape(name, heads, dim, str(spec.dtype)) for name in "kv")
        return {k: keys.unflatten(2, (dim, tokens)).mT, v: values.unflatten(2, (tokens, dim))}
    return None


def whole_pages(name: str, cache: torch.Tensor, blocks: int, shards: int) -> Planes:
    """Describes each page as one row of bytes, which only a peer with the same pages can take."""
    rows, ratio = cache.view(torch.uint8), cache.shape[0] // blocks
    extent = 1 + sum(
        (count - 1) * rows.stride(axis) for axis, count in enumerate(rows.shape[1:], 1)
    )
    if extent != math.prod(rows.shape[1:]):
        raise ModelError(
            f"the pages of `{name}` are not contiguous; set VLLM_KV_CACHE_LAYOUT=LBHNC"
        )
    length = (ratio - 1) * rows.stride(0) + extent
    pages = rows.as_strided((blocks, 1, 1, length), (ratio * rows.stride(0), length, length, 1))
    return {PartShape(f"page of {cache.dtype}", shards, length): pages}


def state_planes(cache: torch.Tensor, spec: MambaSpec, vllm_config: VllmConfig) -> Planes:
    """Splits Mamba 2's and gated delta nets' state by head. Any other needs an equal TP."""
    tp = vllm_config.parallel_config.tensor_parallel_size
    pages = cache.view(torch.uint8).flatten(1)
    is_mamba2 = spec.mamba_type == MambaAttentionBackendEnum.MAMBA2
    is_known = is_mamba2 or spec.mamba_type == MambaAttentionBackendEnum.GDN_ATTN
    order = "by channel" if is_conv_state_dim_first() else "by tap"
    if not is_known or len(spec.shapes) != 2 or spec.tp_replicated:
        length = spec.state_content_size_bytes
        return {PartShape(f"state {order}", tp, length): pages[:, None, None, :length]}

    split = derive_mamba_conv_split(spec, tp, require_dim_first=False)
    (conv_bytes, ssm_bytes), (heads, head_dim, state_dim) = split.ssm_sizes, spec.shapes[1]
    start = round_up(conv_bytes, spec.state_alignment)
    ssm = pages[:, start : start + ssm_bytes].unflatten(1, (heads, 1, -1))
    planes = {PartShape(f"ssm as {spec.dtypes[1]}", heads * tp, ssm.shape[3]): ssm}

    widths = (head_dim, state_dim, state_dim) if is_mamba2 else (state_dim, state_dim, head_dim)
    conv, first, taps, size = pages[:, :conv_bytes], 0, split.conv_rows, split.conv_dtype_size
    for section, (channels, width) in enumerate(zip(split.local_proj_dims, widths, strict=True)):
        # kvferry strides over groups whose length is a power of two, so a head is that wide.
        chunk = width & -width
        own = channels // chunk
        if is_conv_state_dim_first():
            view = conv.narrow(1, first * taps * size, channels * taps * size)
            view = view.unflatten(1, (own, -1))
        else:
            view = conv.unflatten(1, (taps, -1)).narrow(2, first * size, channels * size)
            view = view.unflatten(2, (own, -1)).transpose(1, 2)
        is_copied = is_mamba2 and section > 0 and own == 1 and _has_one_group(vllm_config)
        name = f"conv {section} as {spec.dtypes[0]} {order}"
        shape = PartShape(name, 1 if is_copied else own * tp, chunk * taps * size)
        planes[shape] = view.unsqueeze(2)
        first += channels
    return planes


def _has_one_group(vllm_config: VllmConfig) -> bool:
    """Whether all heads share one B and C, of which every rank then holds a copy."""
    config = vllm_config.model_config.hf_text_config
    return 1 in (getattr(config, "n_groups", None), getattr(config, "mamba_n_groups", None))
