"""`mask_to_rle_pytorch`, of SAM and of SAM 2."""

import hashlib
import itertools
from unittest import mock

import torch
from sam2.utils import amg as sam2_amg
from segment_anything.utils import amg

from support import gpu_costs, memory


def discs(count, height, width):
    """Some reach over an edge."""
    y, x, radius = torch.rand(3, count, 1, 1)
    rows, columns = torch.linspace(0, 1, height)[:, None], torch.linspace(0, 1, width)
    return (rows - y) ** 2 + (columns - x) ** 2 < (radius / 2) ** 2


def digest(encoded):
    """The text of a list, a dict or an int differs from that of a tuple or a NumPy value."""
    kinds = {type(n).__name__ for rle in encoded for n in (*rle["size"], *rle["counts"])}
    return len(encoded), sorted(kinds), hashlib.sha256(repr(encoded).encode()).hexdigest()


def encoded(*batches):
    """Each package's encodings, and how many the stock code made, as its searches show."""
    sizes = []

    def search(x):
        sizes.append(x.numel())
        return torch.nonzero(x)

    with mock.patch.object(torch.Tensor, "nonzero", search):
        found = [digest(each.mask_to_rle_pytorch(x)) for x in batches for each in (amg, sam2_amg)]
    return found, sum(size > 100_000 for size in sizes)  # a probe is smaller


def case_objects():
    return encoded(discs(5, 300, 400), discs(1, 401, 399), discs(23, 480, 640))


def case_uniform():
    ones = torch.ones(3, 200, 300, dtype=torch.bool)
    return encoded(ones, ~ones, torch.cat([ones, ~ones, ones]))


def case_corners():
    """Every choice of them. The number of pixels is no multiple of 8."""
    masks = torch.zeros(17, 101, 103, dtype=torch.bool)
    corners = [*itertools.product((False, True), repeat=4), (True,) * 4]
    masks[:, [0, 0, -1, -1], [0, -1, 0, -1]] = torch.tensor(corners)
    return encoded(masks)


def case_noise():
    return encoded(*(torch.rand(3, 200, 300) < share for share in (1e-4, 0.005, 0.02, 0.5, 0.999)))


def case_thin():
    shapes = (2, 1, 70_000), (2, 70_000, 1), (700, 13, 15)
    return encoded(*(torch.rand(shape) < share for shape in shapes for share in (1e-3, 0.5)))


def case_layouts():
    masks = discs(6, 300, 400)
    stored = (
        masks.permute(order).contiguous().permute([order.index(axis) for axis in range(3)])
        for order in itertools.permutations(range(3))
    )
    broadcast = (
        part.expand_as(masks) for part in (masks[:1], masks[:, 99:100], masks[..., 99:100])
    )
    return encoded(*stored, *broadcast, masks[1::2, 7:, ::2])


def case_integers():
    kinds = torch.uint8, torch.int8, torch.int16, torch.int32, torch.int64
    return encoded(*map(discs(3, 200, 300).to, kinds))


def case_labels():
    """A run ends at any change of value."""
    labels = discs(3, 200, 300) * 2 - discs(3, 200, 300).long()
    labels[0, 0, 0], labels[1, 0, 0] = 256, -1
    return encoded(labels, labels.abs().byte())


def case_random():
    def batch():
        height, width = torch.randint(1, 200, (2,)).tolist()
        masks = discs(140_000 // (height * width) + 1, height, width)
        return masks ^ (torch.rand(masks.shape) < 10 ** (-5 * torch.rand(())))

    return encoded(*(batch() for _ in range(10)))


def case_inference_mode():
    with torch.inference_mode():
        return encoded(discs(3, 200, 300))


def case_compiled():
    return digest(torch.compile(amg.mask_to_rle_pytorch, backend="eager")(discs(3, 200, 300)))


def case_small():
    return encoded(discs(0, 300, 400), discs(2, 5, 7), discs(1, 1, 1))


def case_refused():
    masks, errors = discs(3, 200, 300), []
    for wrong in (masks.float(), masks[0], masks[None], masks[:, :0], masks.numpy()):
        try:
            amg.mask_to_rle_pytorch(wrong)
        except Exception as error:
            errors.append(repr(error))
    return errors


def wide_mask():
    return discs(1, 1024, 1024)


def case_one_wide_mask():
    return amg.mask_to_rle_pytorch(wide_mask())


def case_past_int_max():
    """2,049 times 2^20 pixels, with 500 MB of room."""
    masks = wide_mask().expand(2049, -1, -1)
    with memory.address_space_limit(500 * 10**6):
        found = amg.mask_to_rle_pytorch(masks)
    return len(found), found[:1], all(rle == found[0] for rle in found)


def case_costs():
    """`{masks: (ops, host syncs, result)}`, once the checks of a first call are over."""
    found = {}
    for count in (16, 64):
        masks = discs(1, 1024, 1024).repeat(count, 1, 1)
        amg.mask_to_rle_pytorch(masks[:5])
        with gpu_costs.counting() as counts:
            result = amg.mask_to_rle_pytorch(masks)
        found[count] = counts.ops, counts.syncs, digest(result)
    return found
