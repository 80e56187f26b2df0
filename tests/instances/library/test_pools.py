"""What each pool must hold, whatever measurement adds or drops."""

from dataclasses import replace

import pytest

from ckprof.instances.core.algorithm import GRADIENT_DTYPES
from ckprof.instances.library.config import SIGNATURES
from ckprof.instances.library.registry import GPU_POOLS, TESTS_POOL, registered
from ckprof.ops import Signature
from definition import each_direction
from targets import H100
from verifying import ragged


def matrix_tiles(pool, signature):
    tiles = (getattr(instance.algorithm, "tile", ()) for instance in registered(pool, signature))
    return {tile for tile in tiles if len(tile) == 3}


@each_direction
def test_each_classic_tile_has_a_twin_in_the_tile_pool(direction):
    lacking = {
        (signature.dtype, signature.layout, tile)
        for signature in SIGNATURES
        if (signature.direction, signature.rank) == (direction, 2)
        for tile in matrix_tiles("classic", signature) - matrix_tiles("tile", signature)
    }
    assert matrix_tiles("classic", Signature(direction)) and not lacking


@each_direction
def test_the_tests_pool_is_small_and_has_every_family(direction):
    signature = Signature(direction, dtype="bf16")
    small = [instance.family for instance in registered(TESTS_POOL, signature)]
    assert sorted(small) == sorted({i.family for p in GPU_POOLS for i in registered(p, signature)})


@each_direction
@pytest.mark.parametrize("pool", [*GPU_POOLS, TESTS_POOL])
def test_each_pool_alone_takes_an_awkward_problem_of_any_size(pool, direction):
    base = ragged(3, G=3, C=5, K=7, layout="NCHW", direction=direction)
    for problem in (replace(base, N=n, dtype=t) for n in (1, 2**24) for t in GRADIENT_DTYPES):
        assert any(not i.why_not(problem, H100) for i in registered(pool, problem.signature))
