"""The PTX runner gives known answers, and catches faults. Small kernels show each one."""

from types import SimpleNamespace

import pytest
import torch

from support.compare import assert_same
from support.faults import KernelFault, Unsupported
from support.ptx import ORDERS, Gpu, simulating

triton = pytest.importorskip("triton", minversion="3.6")
tl = triton.language

pytestmark = pytest.mark.needs("gcc")

NAN, INF, TINY = float("nan"), float("inf"), 2.0**-140


@pytest.fixture(params=["sm_80", "sm_90"])
def gpu(request):
    torch.manual_seed(0)
    with simulating(request.param) as gpu:
        yield gpu


@triton.jit
def scans(x, out, N: tl.constexpr):
    at = tl.program_id(0) * N + tl.arange(0, N)
    value = tl.load(x + at)
    tl.store(out + at, tl.cumsum(value, 0) + tl.max(value) - tl.min(value) * tl.sum(value))


@pytest.mark.parametrize("dtype", [torch.int32, torch.int64])
def test_scans_and_reductions(gpu, dtype):
    x = torch.randint(-999, 999, (3, 512), dtype=dtype)
    expected = x.cumsum(1) + x.amax(1, True) - x.amin(1, True) * x.sum(1, True)
    for gpu.order in ORDERS:
        out = torch.zeros_like(x)
        scans[(3,)](x, out, 512)
        assert torch.equal(out.long(), expected)
    assert (gpu.launches[0].read, gpu.launches[0].written) == (x.nbytes, x.nbytes)


@triton.jit
def transpose(x, out, N: tl.constexpr):
    at = tl.arange(0, N)[:, None] * N + tl.arange(0, N)[None, :]
    tl.store(out + at, tl.trans(tl.load(x + at)))


@pytest.mark.parametrize("dtype", [torch.int8, torch.int16, torch.int32])
@pytest.mark.parametrize("side", [16, 64])
def test_transpose(gpu, dtype, side):
    x = torch.randint(-128, 128, (side, side), dtype=dtype)
    for gpu.order in ORDERS:
        out = torch.zeros_like(x)
        transpose[(1,)](x, out, side)
        assert torch.equal(out, x.t())


@triton.jit
def integers(x, y, out, N: tl.constexpr):
    at = tl.arange(0, N)
    a, b = tl.load(x + at), tl.load(y + at)
    tl.store(out + at, a // b)
    tl.store(out + N + at, a % b + a // 7)
    tl.store(out + 2 * N + at, (a >> (b & 15)) ^ (a << (b & 15)))
    tl.store(out + 3 * N + at, a * b + tl.abs(a) + (a >> 8).to(tl.int8))


@pytest.mark.parametrize("dtype", [torch.int16, torch.int32, torch.int64])
def test_integers(gpu, dtype):
    most = torch.iinfo(dtype).max
    a, b = torch.randint(-most, most, (2, 128), dtype=dtype) >> torch.randint(12, (2, 128)).to(
        dtype
    )
    b |= 1
    out = torch.zeros(4, 128, dtype=dtype)
    integers[(1,)](a, b, out, 128)
    assert torch.equal(out[0], a.div(b, rounding_mode="trunc"))
    assert torch.equal(out[1], a.fmod(b) + a.div(7, rounding_mode="trunc"))
    assert torch.equal(out[2], (a >> (b & 15)) ^ (a << (b & 15)))
    assert torch.equal(out[3], a * b + a.abs() + (a >> 8).to(torch.int8))


@triton.jit
def convert(x, out, N: tl.constexpr):
    at = tl.program_id(0) * N + tl.arange(0, N)
    tl.store(out + at, tl.load(x + at).to(out.dtype.element_ty))


def test_every_float16_and_the_numbers_between(gpu):
    dtype = torch.float16
    every = torch.arange(-(2**15), 2**15).short().view(dtype)
    wide = every.float()
    between = wide / 2 + wide.roll(1) / 2
    for x, to in ((every, torch.float32), (between, dtype), (wide * 1.7, dtype)):
        out = torch.zeros_like(x, dtype=to)
        convert[(len(x) // 128,)](x, out, 128)
        assert_same(out, x.to(to))


def run_ptx(body, *args, warps=1, shared=0, **options):
    """`body` finds its arguments in %rd0 and up, and its thread's number in %r0."""
    params = ", ".join(f".param .u64 p{i}" for i in range(len(args)))
    loads = "".join(f"ld.param.u64 %rd{i}, [p{i}];" for i in range(len(args)))
    registers = ".reg .pred %p<9>; .reg .b32 %r<9>; .reg .b64 %rd<9>; mov.u32 %r0, %tid.x;"
    ptx = f".entry test({params}) {{ {registers} {loads} {body} ret; }}"
    kernel = SimpleNamespace(name="test", asm={"ptx": ptx}, warps=warps, shared_bytes=shared)
    Gpu(**options).execute(kernel, (1,), args)


@pytest.mark.parametrize(
    ("opcode", "a", "b", "expected"),
    [
        ("max.f32", NAN, 1, 1),
        ("min.f32", 1, NAN, 1),
        ("max.NaN.f32", 1, NAN, NAN),
        ("min.f32", 0.0, -0.0, -0.0),
        ("min.f32", -0.0, 0.0, -0.0),
        ("max.f32", -0.0, 0.0, 0.0),
        ("max.f32", 0.0, -0.0, 0.0),
        ("div.rn.f32", TINY, TINY, 1),
        ("div.rn.ftz.f32", TINY, TINY, NAN),
        ("mul.rn.f32", 2.0**-70, -(2.0**-70), -TINY),
        ("mul.rn.ftz.f32", 2.0**-70, -(2.0**-70), -0.0),
        ("sub.rn.f32", INF, INF, NAN),
        ("setp.ne.f32", NAN, 1, 0),
        ("setp.neu.f32", NAN, 1, 1),
        ("setp.ge.f32", NAN, 1, 0),
        ("setp.eq.ftz.f32", TINY, 0, 1),
    ],
)
def test_float_rules(opcode, a, b, expected):
    x = torch.tensor([a, b, 7.0])
    step = f"{opcode} %r3, %r1, %r2;"
    if opcode.startswith("setp"):
        step = f"{opcode} %p0, %r1, %r2; selp.f32 %r3, 0f3F800000, 0f00000000, %p0;"
    run_ptx(f"ld.global.v2.b32 {{%r1, %r2}}, [%rd0]; {step} st.global.b32 [%rd0+8], %r3;", x)
    assert_same(x[2], torch.tensor(float(expected)))


@pytest.mark.parametrize(
    ("a", "expected"), [(2.9, 2), (-2.9, -2), (NAN, 0), (INF, 2**31 - 1), (-1e10, -(2**31))]
)
def test_a_float_is_cut_to_an_integer_and_saturates(a, expected):
    x = torch.tensor([a, 7.0])
    run_ptx("ld.global.b32 %r1, [%rd0]; cvt.rzi.s32.f32 %r2, %r1; st.global.b32 [%rd0+4], %r2;", x)
    assert x.view(torch.int32)[1] == expected


@pytest.mark.parametrize(
    ("step", "expected"),
    [
        ("shfl.sync.idx.b32 %r1, %r0, 3, 0x181F, -1;", lambda i: i // 8 * 8 + 3),
        ("shfl.sync.down.b32 %r1, %r0, 2, 31, -1;", lambda i: i + 2 if i < 30 else i),
        ("setp.lt.s32 %p0, %r0, 5; vote.sync.ballot.b32 %r1, %p0, -1;", lambda i: 31),
        ("shf.l.wrap.b32 %r1, 0xF0000000, %r0, 36;", lambda i: i * 16 + 15),
        ("shf.r.wrap.b32 %r1, 0xF0000000, %r0, 28;", lambda i: i * 16 + 15),
        ("prmt.b32 %r1, 0x8000, %r0, 0x9914U;", lambda i: i - 0x8000),
        ("bfi.b32 %r1, %r0, -1, 0, 3;", lambda i: i % 8 - 8),
        ("shr.s32 %r1, -7, 40;", lambda i: -1),
        (
            "and.b32 %r2, %r0, 7; mad.lo.s32 %r2, %r2, 16, global_smem;"
            "stmatrix.sync.aligned.m8n8.x1.shared.b16 [%r2], {%r0}; bar.warp.sync -1;"
            "mad.lo.s32 %r2, %r0, 4, global_smem; ld.shared.b32 %r1, [%r2];",
            lambda i: i,
        ),
    ],
)
def test_rarer_instructions(step, expected):
    out = torch.zeros(32, dtype=torch.int32)
    store = "mad.wide.s32 %rd0, %r0, 4, %rd0; st.global.b32 [%rd0], %r1;"
    run_ptx(step + store, out, shared=128)
    assert out.tolist() == [*map(expected, range(32))]


@triton.jit
def fill(out, count, N: tl.constexpr):
    at = tl.arange(0, N)
    tl.store(out + at, at, at <= count)  # one too many


def test_out_of_bounds_store(gpu):
    with pytest.raises(KernelFault, match=r"out-of-bounds write of 4 bytes.*test_runner\.py"):
        fill[(1,)](torch.zeros(99, dtype=torch.int32)[:37], 37, 128)  # within the storage


@triton.jit
def shifted(x, out, start, N: tl.constexpr):
    at = tl.arange(0, N)
    tl.store(out + at, tl.load(x + tl.multiple_of(start + at, 16)))  # a false promise


def test_misaligned_vector_load(gpu):
    with pytest.raises(KernelFault, match="misaligned read of 16 bytes"):
        shifted[(1,)](torch.zeros(600), torch.zeros(512), 3, 512)


@triton.jit
def strided_sum(x, out, stride, count, OFFSET: tl.constexpr):
    offset, total = tl.zeros((), OFFSET), 0
    for _ in range(count):
        total += tl.load(x + offset).to(tl.int32)
        offset += stride
    tl.store(out, total)


def test_offset_overflow_in_a_loop(gpu):
    x, out = torch.empty(2**31 + 1, dtype=torch.int8), torch.zeros(1, dtype=torch.int32)
    x[:: 2**30] = 5  # three pages are touched
    strided_sum[(1,)](x, out, 2**30, 3, tl.int64)
    assert out == 15
    with pytest.raises(KernelFault, match="out-of-bounds read"):
        strided_sum[(1,)](x, out, 2**30, 3, tl.int32)


@triton.jit
def iou(x, out, N: tl.constexpr, ROUNDED: tl.constexpr):
    at = tl.arange(0, N)
    w, h, areas = tl.load(x + at), tl.load(x + N + at), tl.load(x + 2 * N + at)
    union = areas - w * h
    tl.store(out + at, tl.div_rn(w * h, union) if ROUNDED else w * h / union)


def test_arithmetic_that_a_gpu_may_round_otherwise_is_refused(gpu):
    x, out = torch.rand(3, 512), torch.zeros(512)
    expected = x[0] * x[1] / (x[2] - x[0] * x[1])
    iou[(1,)](x, out, 512, True, enable_fp_fusion=False)
    assert_same(out, expected)
    with pytest.raises(Unsupported, match=r"div\.full\.f32 is approximate"):
        iou[(1,)](x, out, 512, False, enable_fp_fusion=False)
    with pytest.raises(Unsupported, match=r"mul\.f32 is approximate"):
        iou[(1,)](x, out, 512, True)


@triton.jit
def queue(counter, out):
    tl.store(out + tl.atomic_add(counter, 1, sem="relaxed"), tl.program_id(0))


def test_block_order(gpu):
    out = torch.zeros(3, 20, dtype=torch.int32)
    for gpu.order, row in zip(ORDERS, out):
        queue[(20,)](torch.zeros(1, dtype=torch.int32), row)
    forward, backward, shuffled = out.tolist()
    assert forward == backward[::-1] == sorted(shuffled) == list(range(20))
    assert shuffled not in (forward, backward)


@pytest.mark.parametrize("order", ORDERS)
def test_missing_barrier_reads_poison(order):
    body = """mad.lo.s32 %r1, %r0, 4, global_smem; st.shared.b32 [%r1], %r0; {}
    xor.b32 %r1, %r1, 128; ld.shared.b32 %r2, [%r1];
    mad.wide.s32 %rd0, %r0, 4, %rd0; st.global.b32 [%rd0], %r2;"""
    for barrier in ("bar.sync 0;", ""):
        out = torch.zeros(64, dtype=torch.int32)
        run_ptx(body.format(barrier), out, warps=2, shared=256, order=order)
        assert torch.equal(out.long(), torch.arange(64) ^ 32) == bool(barrier)


@pytest.mark.parametrize(
    ("body", "error", "text"),
    [
        ("setp.lt.s32 %p0, %r0, 32; @%p0 bar.sync 0;", KernelFault, "deadlock"),
        (
            "setp.lt.s32 %p0, %r0, 5; @%p0 shfl.sync.bfly.b32 %r1, %r0, 1, 31, -1;",
            KernelFault,
            "deadlock",
        ),
        ("$again: bra $again;", KernelFault, "endless loop"),
        ("div.s32 %r1, 1, %r0;", KernelFault, "division by zero"),
        ("ld.shared.b32 %r1, [global_smem];", KernelFault, "shared"),
        ("ld.u8 %r1, [__local_depot0];", KernelFault, "local"),
        ("tanh.approx.f32 %r1, %r0;", Unsupported, "approximate"),
        ("add.f64 %rd1, %rd1, %rd1;", Unsupported, "not modelled"),
        ("add.rz.f32 %r1, %r0, %r0;", Unsupported, "not modelled"),
        ("max.f32 %r1, %r0, %r0, %r0;", Unsupported, "operands"),
        ("mov.u32 %r1, %clock;", Unsupported, "%clock"),
    ],
)
def test_faults_and_refusals(body, error, text):
    with pytest.raises(error, match=text):
        run_ptx(body, warps=2, patience=1000)
