"""Decode context parallelism, between the connector's own caches.

vLLM cannot start with it on a CPU, so its configs are made here, and only its rule for dealing
tokens is real.
"""

from types import SimpleNamespace

import pytest
import torch
from kvferry import Engine, ModelError
from kvferry.vllm import description
from kvferry.vllm.cache import Cache
from kvferry.vllm.orders import Extent
from vllm.v1.attention.backends.utils import get_dcp_local_seq_lens
from vllm.v1.core.single_type_kv_cache_manager import FullAttentionManager
from vllm.v1.kv_cache_interface import MLAAttentionSpec

BLOCK, BLOCKS, WIDTH, TOKENS = 32, 9, 8, 200
TABLE = [5, 2, 7, 1, 8, 3, 4]


class Rank:
    def __init__(self, backend, kernel_block, rank=0, dcp=1, interleave=1):
        pages = BLOCKS * BLOCK // kernel_block
        self.tensor = torch.full((pages, 1, kernel_block, WIDTH), -1.0)
        spec = MLAAttentionSpec(
            block_size=BLOCK, num_kv_heads=1, max_tp_shards=1, head_size=WIDTH, dtype=torch.float32
        )
        group = SimpleNamespace(
            manager_cls=FullAttentionManager,
            block_size=BLOCK,
            dcp_sharded=True,
            layer_names=["layer"],
            kv_cache_specs={"layer": spec},
        )
        config = SimpleNamespace(
            kv_cache_groups=[group],
            transfer_group_ids=[0],
            kv_cache_tensors=[SimpleNamespace(layers=["layer"])],
            num_blocks=BLOCKS,
            kv_cache_layout="LBHNC",
        )
        layer = SimpleNamespace(get_attn_backend=lambda: SimpleNamespace(get_name=lambda: backend))
        vllm_config = SimpleNamespace(
            parallel_config=SimpleNamespace(
                tensor_parallel_size=dcp,
                pipeline_parallel_size=1,
                decode_context_parallel_size=dcp,
                cp_kv_cache_interleave_size=interleave,
            ),
            compilation_config=SimpleNamespace(static_forward_context={"layer": layer}),
            model_config=SimpleNamespace(served_model_name="m", revision=None, quantization=None),
            cache_config=SimpleNamespace(cache_dtype="auto"),
        )
        caches = {"layer": self.tensor}
        self.described = description.describe(vllm_config, config, caches)
        self.engine = Engine(self.described.model.build(), rank=rank, **self.described.split)
        self.cache = Cache(self.engine, self.described, config, caches)
        counts = get_dcp_local_seq_lens(torch.arange(TOKENS + 1), dcp, rank, interleave)
        self.tokens = torch.arange(TOKENS)[counts.diff() > 0].float()

    def rows(self):
        """The index of each of the rank's tokens among the tensor's rows."""
        places = torch.arange(len(self.tokens))
        return torch.tensor(TABLE)[places // BLOCK] * BLOCK + places % BLOCK


@pytest.fixture(autouse=True)
def one_stage(monkeypatch):
    monkeypatch.setattr(description, "_of_every_stage", lambda own: [own])


@pytest.mark.parametrize(
    ("backend", "kernel_block", "prefill", "decode"),
    [
        ("FLASHMLA", BLOCK, (1, 1), (4, 1)),
        ("FLASHMLA", 16, (2, 4), (3, 16)),
        ("FLASHMLA_SPARSE", BLOCK, (1, 1), (2, BLOCK)),
    ],
)
def test_each_rank_loads_the_tokens_that_vllm_deals_it(backend, kernel_block, prefill, decode):
    sources, targets = (
        [Rank(backend, kernel_block, rank, dcp, interleave) for rank in range(dcp)]
        for dcp, interleave in (prefill, decode)
    )
    extent, offers = Extent(keys=b"prompt", tokens=range(TOKENS), tables=[TABLE]), []
    for source in sources:
        source.tensor.view(-1, WIDTH)[source.rows()] = source.tokens[:, None]
        offers.append(source.engine.offer("r", source.cache.blocks(extent)))
    for target in targets:
        target.engine.hint("r", [source.engine.address for source in sources])
        blocks = target.cache.blocks(extent, key_rows=sources[0].described.key_rows)
        assert target.engine.deliver("r", blocks).wait().status == "success"
        expected = torch.full((BLOCKS * BLOCK, WIDTH), -1.0)
        expected[target.rows()] = target.tokens[:, None]
        assert torch.equal(target.tensor.view(-1, WIDTH), expected)
    assert {offer.wait().status for offer in offers} == {"success"}


def test_whole_pages_cannot_be_divided():
    with pytest.raises(ModelError, match=f"--cp-kv-cache-interleave-size {BLOCK}"):
        Rank("FLASHMLA_SPARSE", BLOCK, dcp=2)
