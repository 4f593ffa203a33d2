"""The suite's own test: with a fault planted in a copy of the kernels, it must fail."""

import shutil

import pytest

from support import processes

pytestmark = [pytest.mark.slow, pytest.mark.extra, pytest.mark.needs("interpreter", "gcc")]

ADDRESSES, MATCH = "compiled/test_addresses.py", "compiled/test_matching.py"
HARD = f"{MATCH}::test_hard_input_in_every_order"

#: File, right text, wrong text, and the tests that must notice.
FAULTS = {
    "nonzero reads one past its mask": (
        "nonzero/kernel.py",
        "position < size",
        "position <= size",
        "ops/test_nonzero.py",
    ),
    "stack writes one past its mask": (
        "stack/kernel.py",
        "live = unit < ",
        "live = unit <= ",
        "ops/test_stack.py",
    ),
    "the copy stops one short": (
        "reshape/kernel.py",
        "(unit < units)",
        "(unit < units - 1)",
        "ops/test_reshape.py",
    ),
    "gather accepts the limit": (
        "index/kernel.py",
        "chosen >= limit",
        "chosen > limit",
        "ops/test_index.py::test_an_index_out_of_range",
    ),
    "a 32-bit position": (
        "addressing.py",
        "tl.program_id(0).to(tl.int64) * BLOCK",
        "(tl.program_id(0) * BLOCK).to(tl.int64)",
        f"{ADDRESSES}::test_reshape",
    ),
    "a 32-bit index offset": (
        "index/kernel.py",
        "base + chosen * step",
        "(base + chosen * step).to(tl.int32)",
        f"{ADDRESSES}::test_index_values",
    ),
    "a 32-bit anchor offset": (
        "culling/device.py",
        "row.to(tl.int64)[:, None]",
        "row.to(tl.int32)[:, None]",
        f"{ADDRESSES}::test_match",
    ),
    "a fused multiply-add": (
        "launching.py",
        '["enable_fp_fusion"] = False',
        '["enable_fp_fusion"] = True',
        HARD,
    ),
    "an approximate divide": ("rounding.py", "tl.div_rn(a, b)", "a / b", HARD),
    "a missing mask": (
        "index/kernel.py",
        "tl.load(index + where, live, other=0)",
        "tl.load(index + where)",
        "compiled/test_moving.py -k index_select",
    ),
    "a store in place of an atomic": (
        "match/kernel.py",
        "if shares == 1:",
        "if shares >= 1:",
        HARD,
    ),
    "the last of equal boxes wins": (
        "match/kernel.py",
        "bits > best, box",
        "bits >= best, box",
        HARD,
    ),
    "the last of equal anchors is first": (
        "match/kernel.py",
        "tl.min(tl.where(chosen, lane, TILE), 0)",
        "tl.max(tl.where(chosen, lane, 0), 0)",
        f"{HARD}[ssd]",
    ),
    "the torch path swaps the tie rule": (
        "match/tiled.py",
        "iou > before",
        "iou >= before",
        "ops/test_match.py::test_each_torch_path_at_any_scratch",
    ),
    "the torch path skips a box's best": (
        "match/tiled.py",
        "ceiling >= best.repeat",
        "ceiling * 0.5 >= best.repeat",
        "ops/test_match.py -k crowd",
    ),
    "corners of 16 bits are not rounded": (
        "block_cost/kernel.py",
        "return _rounded(centre - reach, ROUNDING),",
        "return centre - reach,",
        "compiled/test_block_cost.py -k none-torch.float16",
    ),
    "a point on an edge is inside": (
        "pairs/kernel.py",
        "x2 - ax1 > margin",
        "x2 - ax1 >= margin",
        "compiled/test_pairs.py::test_odd_scenes",
    ),
    "a store in place of a pair's atomic": (
        "pairs/kernel.py",
        'tl.atomic_max(best + group, _keys(values, pair, live), live, sem="relaxed")',
        "tl.store(best + group, _keys(values, pair, live), live)",
        "compiled/test_pairs.py::test_odd_lists",
    ),
    "the last of tied anchors is claimed": (
        "claims/kernel.py",
        "place ^ LOW_BITS",
        "place ^ LOW_BITS ^ 1",
        "compiled/test_fused.py::test_task_aligned",
    ),
    "the zeros that a top-k takes are not listed": (
        "task_aligned/kernel.py",
        "is_inside | (number < first)",
        "is_inside",
        "compiled/test_fused.py::test_task_aligned",
    ),
    "a cost's bounds have no slack": (
        "dynamic_k/kernel.py",
        "slack = max(2.0**-10, 4 * torch.finfo(batch.scores.dtype).eps)",
        "slack = 0.0",
        "compiled/test_fused.py::test_dynamic_k",
    ),
    "a mask's last word is packed past its end": (
        "masks/kernel.py",
        "(is_set & (pixel < pixels))",
        "is_set",
        "compiled/test_masks.py",
    ),
    "a run does not go on into the next column": (
        "masks/kernel.py",
        "live & (column > 0)",
        "live & (column < 0)",
        "compiled/test_masks.py",
    ),
    "a false promise of alignment": (
        "stack/kernel.py",
        "address % VECTOR_BYTES or ",
        "",
        "ops/test_stack.py",
    ),
}

#: What must be said of those that only the compiled code shows.
SYMPTOMS = {
    "a 32-bit position": "out-of-bounds",
    "a 32-bit index offset": "out-of-bounds read",
    "a 32-bit anchor offset": "out-of-bounds read",
    "a fused multiply-add": "mul.f32 is approximate",
    "an approximate divide": "div.full.f32 is approximate",
    "a missing mask": "out-of-bounds read",
}


@pytest.mark.parametrize("fault", FAULTS)
def test_the_suite_catches(fault, tmp_path):
    file, right, wrong, tests = FAULTS[fault]
    copy = shutil.copytree(
        processes.ROOT / "kernels" / "tritonsafe_kernels", tmp_path / "tritonsafe_kernels"
    )
    source = (copy / file).read_text()
    assert right in source
    (copy / file).write_text(source.replace(right, wrong))
    command = [
        "-m",
        "pytest",
        "-x",
        "-q",
        "-m",
        "not slow",
        "-p",
        "no:cacheprovider",
        "--hypothesis-profile=no-shrinking",
    ]
    done = processes.python(
        *command,
        *["--compiled"] * tests.startswith("compiled"),
        *f"tests/{tests}".split(),
        cwd=processes.ROOT,
        PYTHONPATH=tmp_path,
        check=False,
    )
    assert done.returncode and (
        "1 failed" in done.stdout or "KernelFault" in done.stdout + done.stderr
    ), done.stdout[-2000:]
    assert SYMPTOMS.get(fault, "") in done.stdout
