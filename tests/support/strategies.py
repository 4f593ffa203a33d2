"""Tensors of every dtype and layout, for property tests."""

import math

import torch
from hypothesis import strategies as st

DTYPES = [
    *(torch.bool, torch.uint8, torch.int8, torch.int16, torch.int32, torch.int64),
    *(torch.float16, torch.bfloat16, torch.float32, torch.float64),
    *(torch.complex64, torch.complex128),
]

dtypes = st.sampled_from(DTYPES)
seeds = st.integers(0, 2**16)


def shapes(min_rank=0, max_rank=4, min_size=0):
    sizes = st.sampled_from([size for size in (1, 2, 3, 4, 8, 17, 0) if size >= min_size])
    return st.lists(sizes, min_size=min_rank, max_size=max_rank)


def filled(shape, dtype, seed, density=0.6):
    generator = torch.Generator().manual_seed(seed)

    def part():
        x = torch.randint(1, 100, (math.prod(shape),), generator=generator).double()
        if dtype.is_floating_point or dtype.is_complex:
            for special in (math.nan, math.inf, -math.inf, 2.0**-24):
                x[torch.rand(len(x), generator=generator) < 0.05] = special
        x[torch.rand(len(x), generator=generator) >= density] = 0
        x[torch.rand(len(x), generator=generator) < 0.05] = -0.0
        return x.view(shape)

    return (torch.complex(part(), part()) if dtype.is_complex else part()).to(dtype)


@st.composite
def tensors(draw, device, shape=None, dtype=None, writable=False):
    shape = list(draw(shapes()) if shape is None else shape)
    dtype, seed = dtype or draw(dtypes), draw(seeds)
    layouts = ["contiguous", "permuted", "strided", "offset"] + ["expanded", "conj"] * (
        not writable
    )
    layout = draw(st.sampled_from(layouts))

    def make(sizes):
        return filled(sizes, dtype, seed).to(device)

    if layout == "permuted":
        order = draw(st.permutations(range(len(shape))))
        return make([shape[axis] for axis in order]).permute(
            [order.index(a) for a in range(len(shape))]
        )
    if layout == "strided" and shape:
        axis = draw(st.integers(0, len(shape) - 1))
        return make([size * (1 + (a == axis)) for a, size in enumerate(shape)])[
            (slice(None),) * axis + (slice(None, None, 2),)
        ]
    if layout == "offset":
        return make([math.prod(shape) + 1])[1:].view(shape)
    if layout == "expanded":
        return make([size if draw(st.booleans()) else 1 for size in shape]).expand(shape)
    return make(shape).conj() if layout == "conj" else make(shape)
