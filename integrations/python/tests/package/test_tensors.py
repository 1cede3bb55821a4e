"""Registering NumPy's and PyTorch's tensors, and viewing the engine's memory as theirs."""

import itertools
import threading
import weakref

import kvferry
import numpy as np
import pytest
import torch
from rank import MODEL, PLANES


def move(source, source_pool, target, target_pool):
    offer = source.offer("r", kvferry.Blocks(source_pool, ["a", "b"], [2, 0]))
    target.hint("r", [source.address])
    outcome = target.deliver("r", kvferry.Blocks(target_pool, ["a", "b"], [0, 1])).wait()
    assert (outcome.reason, offer.wait().reason) == (None, None)
    return outcome


@pytest.mark.parametrize("order", list(itertools.permutations(range(4))), ids=str)
def test_the_layout_is_taken_from_the_strides(source, target, order):
    shape = [(3, 2, 4, 8)[axis] for axis in order]
    tensors = {name: torch.zeros(shape).permute(*np.argsort(order)) for name in PLANES}
    move(source.engine, source.pool, target.engine, target.engine.register(tensors))
    for tensor, expected in zip(tensors.values(), source.cache, strict=True):
        np.testing.assert_array_equal(tensor[:2], expected[[2, 0]])


@pytest.mark.parametrize("layout", ["nhd", "cross-layer-hnd", "candle"])
def test_the_engines_memory_is_seen_as_tensors_that_keep_it_alive(source, target, layout):
    pool = target.engine.allocate(2, 4, layout=layout)
    assert pool.planes == PLANES
    arrays = [np.from_dlpack(pool.tensor(*name)) for name in PLANES]
    tensor = torch.from_dlpack(pool.tensor(*PLANES[0]))
    assert move(source.engine, source.pool, target.engine, pool).transmissions[0].lane == "mapped"
    del pool
    target.engine.shutdown()
    moved = np.stack([array.reshape(2, 2, 4, 8) for array in arrays])
    np.testing.assert_array_equal(moved, source.cache[:, [2, 0]])
    tensor.fill_(7)
    assert (arrays[0] == 7).all()


def test_a_compressed_tensor_has_a_row_for_each_group():
    parts = [kvferry.Part("x", 1, 2, "float32")]
    rows = kvferry.Component("rows", [0], parts, tokens_per_row=16)
    model = kvferry.Model("m", 1, [rows, kvferry.Component("every", [0], parts)])
    ends = []
    for fill in (1.0, 0.0):
        engine = kvferry.Engine(model)
        tensors = {("rows", 0, "x"): torch.full((3, 1, 1, 2), fill)}
        tensors["every", 0, "x"] = torch.full((3, 1, 8, 2), fill)
        ends += [engine, engine.register(tensors)]
    assert move(*ends).bytes == (16 + 1) * 8
    assert tensors["rows", 0, "x"][:, 0, 0, 0].tolist() == [0, 1, 0]


def test_tensors_in_a_shared_buffer_are_mapped_and_keep_it_alive(source, target):
    cache = torch.from_dlpack(target.engine.allocate_shared(target.cache.nbytes))
    cache = cache.view(torch.float32).view(target.cache.shape)
    pool = target.engine.register(dict(zip(PLANES, cache, strict=True)))
    assert move(source.engine, source.pool, target.engine, pool).transmissions[0].lane == "mapped"
    del pool
    target.engine.shutdown()
    np.testing.assert_array_equal(cache[:, :2], source.cache[:, [2, 0]])


def test_bfloat16_moves_between_pytorch_and_numpys_integers():
    model = kvferry.Model("bf16", 1, [kvferry.Component.attention([0], 1, 8, torch.bfloat16)])
    tensors, arrays = torch.randn(2, 3, 1, 4, 8).bfloat16(), np.zeros((2, 2, 1, 4, 8), np.int16)
    with kvferry.Engine(model) as source, kvferry.Engine(model) as target:
        ours = source.register(dict(zip(PLANES, tensors, strict=False)))
        move(source, ours, target, target.register(dict(zip(PLANES, arrays, strict=False))))
        with pytest.raises(kvferry.PoolError, match="needs elements of bf16"):
            source.register(dict(zip(PLANES, tensors.half(), strict=False)))
    np.testing.assert_array_equal(arrays, tensors.view(torch.int16)[:, [2, 0]])


def test_tensors_live_for_as_long_as_a_transfer_uses_them(source, target):
    cache, freed = source.cache.copy(), threading.Event()
    weakref.finalize(cache, freed.set)
    pool = source.engine.register(dict(zip(PLANES, cache, strict=True)))
    offer = source.engine.offer("r", kvferry.Blocks(pool, ["a"], [1]))
    del cache, pool
    assert not freed.is_set()
    assert target.ask(source, "r", "a", [0]).wait().status == offer.wait().status == "success"
    np.testing.assert_array_equal(target.cache[:, 0], source.cache[:, 1])
    assert freed.wait(30)


def read_only(array):
    array.flags.writeable = False
    return array


@pytest.mark.parametrize(
    ("spoil", "problem"),
    [
        (lambda it: it.swapaxes(1, 2), "permute"),
        (lambda it: it[:2], "permute"),
        (lambda it: it[0], "permute"),
        (lambda it: it[::-1], "negative stride"),
        (lambda it: it.astype(np.float64), "needs elements of fp32"),
        (lambda it: torch.zeros(1, 2, 4, 8).expand(it.shape), "share bytes"),
        (lambda it: torch.zeros(it.shape, requires_grad=True), "DLPack"),
        (lambda it: it.tolist(), "DLPack"),
        (read_only, "read-only"),
    ],
)
def test_an_unusable_tensor_is_refused_with_its_fault(source, spoil, problem):
    tensors = {name: np.zeros((3, 2, 4, 8), np.float32) for name in PLANES}
    tensors[PLANES[-1]] = spoil(tensors[PLANES[-1]])
    with pytest.raises(kvferry.PoolError, match=problem):
        source.engine.register(tensors)


def test_tensors_must_be_those_of_the_ranks_planes():
    tensors = {name: np.zeros((3, 2, 4, 8), np.float32) for name in PLANES}
    with kvferry.Engine(MODEL, pp=2, rank=1) as engine:
        assert engine.layers == range(1, 2)
        with pytest.raises(kvferry.PoolError, match="holds no plane"):
            engine.register(tensors)
        with pytest.raises(kvferry.PoolError, match="is missing"):
            engine.register({PLANES[2]: tensors[PLANES[2]]})
        with pytest.raises(kvferry.PoolError, match="overlaps"):
            engine.register(dict.fromkeys(PLANES[2:], tensors[PLANES[2]]))
