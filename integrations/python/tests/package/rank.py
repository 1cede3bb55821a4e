"""A small model, and an engine with a pool for it."""

import kvferry
import numpy as np

MODEL = kvferry.Model("test", 2, [kvferry.Component.attention([0, 1], 2, 8, "float32")])
PLANES = [("attention", layer, part) for layer in (0, 1) for part in "kv"]


class Rank:
    """An engine with a registered array of (plane, slot, head, token, element)."""

    def __init__(self, seed=None, **settings):
        shape = (len(PLANES), 8, 2, 4, 8)
        self.cache = np.zeros(shape, np.float32)
        if seed is not None:
            self.cache[:] = np.random.default_rng(seed).random(shape)
        self.engine = kvferry.Engine(MODEL, **{"transport": "ucx", **settings})
        self.pool = self.engine.register(dict(zip(PLANES, self.cache, strict=True)))

    def blocks(self, keys, slots, **options):
        return kvferry.Blocks(self.pool, list(keys), slots, **options)

    def ask(self, source, request_id, keys, slots, **options):
        self.engine.hint(request_id, [source.engine.address])
        return self.engine.deliver(request_id, self.blocks(keys, slots, **options))
