"""A worker extension, through which tests look at a server's cache and hold its model up."""

import hashlib
import itertools
import time
from pathlib import Path

import torch


class Probe:
    def _caches(self):
        from vllm.distributed.kv_transfer import get_kv_transfer_group

        return get_kv_transfer_group()._worker._sender._cache._caches

    def zero_cache(self):
        with torch.inference_mode():
            for cache in self._caches().values():
                cache.zero_()

    def written_blocks(self):
        """For each layer, the digests of its blocks that are not all zeros, by block id."""

        def digests(cache):
            blocks = cache.view(torch.uint8).flatten(1)
            written = blocks[1:][blocks[1:].any(1)]
            return [hashlib.sha256(block.numpy()).hexdigest() for block in written]

        return [digests(cache) for cache in self._caches().values()]

    def slots_in_use(self):
        from vllm.distributed.kv_transfer import get_kv_transfer_group

        stats = get_kv_transfer_group()._worker._engine.stats()
        return stats.sessions + stats.pinned_slots + stats.quarantined_slots + stats.unused_hints

    def stored_blocks(self):
        from vllm.distributed.kv_transfer import get_kv_transfer_group

        tiers = get_kv_transfer_group()._worker._engine.stats().store.tiers
        return sum(tier.blocks for tier in tiers.values())

    def _before_each_layer(self, hook):
        """Replaces the hook of any earlier call."""
        for layer in self.vllm_config.compilation_config.static_forward_context.values():

            def forward(*arguments, impl=layer.impl, **options):
                hook()
                return type(impl).forward(impl, *arguments, **options)

            layer.impl.forward = forward

    def hold(self, layers, gate):
        """Once `layers` layers have run, makes the file `gate`, and waits until it is gone."""
        calls = itertools.count()

        def hook():
            if next(calls) == int(layers):
                Path(gate).touch()
                while Path(gate).exists():
                    time.sleep(0.01)

        self._before_each_layer(hook)

    def slow_down(self, seconds):
        """Adds `seconds` to each layer."""
        self._before_each_layer(lambda: time.sleep(float(seconds)))
