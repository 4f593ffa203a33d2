"""What can be read from the compiled kernels, with no GPU."""

import json

import pytest

from support import features, processes

pytestmark = [pytest.mark.needs("every_kernel"), pytest.mark.slow]


@pytest.fixture(
    scope="module",
    params=[pytest.param("sm_80", marks=pytest.mark.other_releases), "sm_90", "sm_100", "gfx942"],
)
def target(request):
    if request.param in ("sm_100", "gfx942") and features.triton_version() < (3, 6):
        pytest.skip("an older Triton may lack this GPU, or need ROCm's linker")
    return request.param


@pytest.fixture(scope="module")
def launches(target):
    done = processes.python(processes.TESTS / "kernels" / "compile_all.py", target)
    return json.loads(done.stdout.splitlines()[-1])


def each_kernel(launches):
    return {
        f"{name}: {k['name']}": k for name, launch in launches.items() for k in launch["kernels"]
    }


def test_every_kernel_is_compiled(launches):
    sources = (processes.ROOT / "kernels").rglob("kernel.py")
    lines = [line for path in sources for line in path.read_text().splitlines()]
    defined = {
        line[4:].partition("(")[0]
        for line in lines
        if line.startswith("def ") and "_kernel(" in line
    }
    assert {kernel["name"] for kernel in each_kernel(launches).values()} == defined


def test_no_spills(launches, target):
    """An older ptxas chooses to spill two words of some kernels. AMD's GPUs never run a sweep."""
    most = 0 if features.triton_version() >= (3, 6) else 8
    spilling = [name for name, k in each_kernel(launches).items() if k["spills"] > most]
    spilling = [name for name in spilling if target != "gfx942" or "sweep_kernel" not in name]
    features.assert_figure(not spilling, spilling)


def test_sixteen_byte_accesses_at_odd_lengths(launches):
    """The lists of pairs are read from any offset, and written one hit at a time.

    The fused assigners read a few columns of each row.
    """
    for name, launch in launches.items():
        first = launch["kernels"][0]
        if not any(word in name for word in ("strided", "_pairs", "fused")):
            stores = first["wide_stores"] or first["name"] in ("count_kernel", "best_kernel")
            features.assert_figure(first["wide_loads"] and stores, name)


def test_a_new_box_count_or_image_size_compiles_nothing(launches):
    assert [
        name for name, launch in launches.items() if launch["variants"] > launch["first variants"]
    ] == []


def test_few_launches(launches):
    for name, launch in launches.items():
        assert len(launch["kernels"]) == launch["expected"] <= (10 if "fused" in name else 3), name


def test_no_offset_is_multiplied_in_32_bits(launches):
    """The interpreter cannot show this, because its loop variables are Python's integers."""
    assert [
        name for name, kernel in each_kernel(launches).items() if kernel["narrow_multiplies"]
    ] == []


def test_the_iou_has_no_approximate_divide_and_no_fused_multiply_add(launches, target):
    ops = {op for kernel in each_kernel(launches).values() for op in kernel["float_ops"]}
    assert ops == ({"div.rn.f32"} if target.startswith("sm_") else set())
