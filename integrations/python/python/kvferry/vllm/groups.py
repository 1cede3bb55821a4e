"""Which tokens each of vLLM's cache groups keeps."""

from dataclasses import dataclass

from vllm.config import VllmConfig
from vllm.v1.core.single_type_kv_cache_manager import (
    FullAttentionManager,
    MambaManager,
    SlidingWindowManager,
)
from vllm.v1.kv_cache_interface import KVCacheConfig

from ..errors import ModelError


@dataclass(frozen=True)
class Group:
    index: int
    block_size: int
    """The prompt's tokens that a block spans, over all the context ranks."""
    window: int | None = None
    """How many tokens before the next one it keeps."""
    draft_blocks: int | None = None
    """For recurrent state, the blocks that follow the state's in a block table."""
    cp: int = 1
    """The context ranks that divide its tokens."""

    @property
    def is_state(self) -> bool:
        return self.draft_blocks is not None

    @property
    def is_paged(self) -> bool:
        return self.window is None and not self.is_state

    def first_token(self, tokens: range) -> int:
        """The first of `tokens` that the group keeps."""
        return max(tokens.start, tokens.stop - (self.window or tokens.stop))


def transferred_groups(vllm_config: VllmConfig, config: KVCacheConfig) -> list[Group]:
    groups, cp = [], vllm_config.parallel_config.decode_context_parallel_size
    for index in config.transfer_group_ids:
        group = config.kv_cache_groups[index]
        # A subclass may free or reuse blocks by other rules, so only these very classes are taken.
        if group.manager_cls is FullAttentionManager:
            groups.append(Group(index, group.block_size * cp, cp=cp))
        elif group.manager_cls is SlidingWindowManager and group.prefix_cacheable:
            groups.append(Group(index, group.block_size, window=group.sliding_window_reach))
        elif group.manager_cls is MambaManager:
            drafts = group.manager_config.params.num_speculative_blocks
            groups.append(Group(index, group.block_size, draft_blocks=drafts))
        else:
            raise ModelError(
                f"kvferry cannot transfer this model's {group.manager_cls.__name__} cache; "
                "try --disable-hybrid-kv-cache-manager"
            )
        if cp > 1 and group.dcp_sharded != groups[-1].is_paged:
            raise ModelError(
                "kvferry needs context parallelism to divide all of a model's full attention and "
                "nothing else, which a draft model may not; leave out one of the two"
            )
    return groups
