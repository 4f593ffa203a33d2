/* The machine that a translated kernel runs on: checked memory, threads, warps and barriers.
 *
 * A thread is a call of `advance`, which returns whenever the thread has to wait for others. A warp
 * runs to its next barrier before the next warp starts, so that a missing barrier shows.
 */
#include <math.h>
#include <setjmp.h>
#include <stdint.h>
#include <stdio.h>
#include <string.h>

typedef uint8_t u8, b8;
typedef uint16_t u16, b16;
typedef uint32_t u32, b32;
typedef uint64_t u64, b64;
typedef int8_t s8;
typedef int16_t s16;
typedef int32_t s32;
typedef int64_t s64;
typedef __int128 s128;

enum { LANES = 32, SHARED_BASE = 1024, POISON = 0xA5 };
enum { FOR_WARP, FOR_BLOCK, FINISHED };
enum { READ, WRITE };

/* Above its own width a register holds anything, so every read casts. */
typedef struct {
    u64 r[REGISTERS], offer, executed;
    _Alignas(16) u8 local[LOCAL_BYTES];
    int id, waits, resume;
} Thread;

/* As `_Job` in Python. `spans` holds pairs of a first address and an end. */
typedef struct {
    u64 *params, *spans, *block_order, *warp_order, *lane_order, *executed;
    u64 span_count, block_count, grid[3], warps, shared_bytes, patience;
    u64 bytes[2], statement, block, thread;
    char fault[128];
} Job;

static Job *job;
static Thread threads[1024];
static u64 ctaid[3], offers[LANES];
static u8 shared[256 * 1024];
static jmp_buf escape;

#define FAIL(at, ...) \
    (job->statement = at, snprintf(job->fault, sizeof job->fault, __VA_ARGS__), longjmp(escape, 1))
#define WAIT(kind, at) t->waits = kind; t->resume = at; return; resume_##at:
#define EXCHANGE(at, mask, value) \
    if ((u32)(mask) != ~0u) FAIL(at, "only whole warps are modelled"); \
    t->offer = value; WAIT(FOR_WARP, at)
#define MIN(a, b) ((a) < (b) ? (a) : (b))
#define MAX(a, b) ((a) > (b) ? (a) : (b))
#define ONES(count) (((s128)1 << MIN(count, 64)) - 1)
#define CALLED static __attribute__((noinline)) /* inlining these only slows the compiler */

CALLED void *in_global(int at, u64 address, u64 size, int way) {
    const char *verb = way == READ ? "read" : "write";
    if (address % size) FAIL(at, "misaligned %s of %lu bytes at %#lx", verb, size, address);
    for (u64 *s = job->spans; s < job->spans + 2 * job->span_count; s += 2) {
        if (address < s[0] || address >= s[1] || size > s[1] - address) continue;
        job->bytes[way] += size;
        return (void *)address;
    }
    FAIL(at, "out-of-bounds %s of %lu bytes at %#lx", verb, size, address);
}

CALLED void *in_shared(int at, u32 address, u64 size, int way) {
    u64 offset = (u32)(address - SHARED_BASE);
    if (offset % size || offset + size > job->shared_bytes)
        FAIL(at, "misaligned or out-of-bounds access to %lu shared bytes at %lu", size, offset);
    return shared + offset;
}

/* Also for generic addresses, which Triton uses for nothing else. */
CALLED void *in_local(int at, u64 address, u64 size, int way) {
    u64 offset = address - (u64)threads[job->thread].local;
    if (offset % size || offset >= LOCAL_BYTES || offset + size > LOCAL_BYTES)
        FAIL(at, "misaligned or out-of-bounds access to %lu local bytes", size);
    return (void *)address;
}

static inline float real(u32 word, int ftz) {
    if (ftz && !(word & 0x7F800000)) word &= 0x80000000;
    return (union { u32 word; float x; }){word}.x;
}

CALLED float from_half(u16 word) {
    int power = word >> 10 & 31, fraction = word & 1023;
    float size = power ? ldexpf(1024 + fraction, power - 25) : ldexpf(fraction, -24);
    return copysignf(power < 31 ? size : fraction ? NAN : INFINITY, word >> 15 ? -1 : 1);
}

/* To the nearest, and of two to the even one. A carry goes into the exponent. */
CALLED u16 to_half(float x) {
    if (isnan(x)) return 0x7FFF;
    int power = MIN(MAX(ilogbf(x), -14), 16);
    float word = (power + 14) * 1024 + rintf(ldexpf(fabsf(x), 10 - power));
    return (signbit(x) ? 0x8000 : 0) | (u16)MIN(word, 0x7C00);
}

/* A GPU's arithmetic gives one NaN, whatever went in. */
CALLED u32 bits(float x, int ftz) {
    u32 word = (union { float x; u32 word; }){x}.word;
    return x != x ? 0x7FFFFFFF : ftz && !(word & 0x7F800000) ? word & 0x80000000 : word;
}

/* -0 is below +0. NaN loses to a number, unless it `spreads`. */
CALLED float extreme(float a, float b, int greatest, int spreads) {
    if (a != a || b != b) return spreads ? NAN : a != a ? b : a;
    return (a == b ? !!signbit(a) : a < b) == greatest ? b : a;
}

CALLED s128 divisor(int at, s128 value) {
    if (!value) FAIL(at, "integer division by zero");
    return value;
}

static inline u64 field(s128 value, u8 start, u8 length, int is_signed) {
    u64 mask = ONES(length), found = value >> MIN(start, 64) & mask;
    return is_signed && found > mask / 2 ? found | ~mask : found;
}

static inline u64 insert(u64 value, u64 into, u8 start, u8 length) {
    u64 mask = start < 64 ? (u64)ONES(length) << start : 0;
    return (into & ~mask) | (value << start % 64 & mask);
}

CALLED u32 permute(u32 low, u32 high, u32 selectors) {
    u32 result = 0;
    for (int i = 0; i < 4; i++, selectors >>= 4) {
        s8 byte = ((u64)high << 32 | low) >> 8 * (selectors & 7);
        result |= (u32)(u8)(selectors & 8 ? byte >> 7 : byte) << 8 * i;
    }
    return result;
}

enum { SHFL_up, SHFL_down, SHFL_bfly, SHFL_idx };
CALLED u64 shuffle(int mode, int lane, u32 b, u32 c) {
    int step = b & 31, segment = c >> 8 & 31, first = lane & segment;
    int limit = first | (c & 31 & ~segment);
    int from = (int[]){lane - step, lane + step, lane ^ step, first | (step & ~segment)}[mode];
    return offers[(mode == SHFL_up ? from >= limit : from <= limit) ? from : lane];
}

/* One half of a lane's register in ldmatrix or stmatrix. Each lane offered the address of a row. */
CALLED u16 *matrix_cell(int at, int lane, int matrix, int half, int transposed) {
    int row = lane / 4, column = lane % 4 * 2 + half;
    u16 *cells = in_shared(at, offers[8 * matrix + (transposed ? column : row)], 16, READ);
    return cells + (transposed ? row : column);
}

static void advance(Thread *t);

static void check_together(Thread *a, Thread *b) {
    if (a->resume == b->resume && a->waits == b->waits) return;
    job->thread = a->id;
    FAIL(MAX(a->resume, b->resume), "deadlock: threads %d and %d do not meet", a->id, b->id);
}

static void run_to_barrier(Thread *warp) {
    do {
        for (int i = 0; i < LANES; i++) {
            job->thread = warp[job->lane_order[i]].id;
            advance(threads + job->thread);
        }
        for (int i = 0; i < LANES; i++) check_together(warp, warp + i), offers[i] = warp[i].offer;
    } while (warp->waits == FOR_WARP);
}

static void run_block(u64 block, u64 *executed) {
    job->block = block;
    for (u64 axis = 0, rest = block; axis < 3; rest /= job->grid[axis++])
        ctaid[axis] = rest % job->grid[axis];
    memset(shared, POISON, job->shared_bytes);
    memset(threads, POISON, job->warps * LANES * sizeof(Thread));
    for (int i = 0; i < job->warps * LANES; i++)
        threads[i].id = i, threads[i].resume = -1, threads[i].executed = 0;
    do {
        for (int i = 0; i < job->warps; i++) run_to_barrier(threads + job->warp_order[i] * LANES);
        for (int i = 1; i < job->warps; i++) check_together(threads, threads + i * LANES);
    } while (threads->waits != FINISHED);
    for (int i = 0; i < job->warps * LANES; i++)
        executed[i / LANES] = MAX(executed[i / LANES], threads[i].executed);
}

int run(Job *given) {
    job = given;
    if (setjmp(escape)) return 1;
    for (u64 i = 0; i < job->block_count; i++)
        run_block(job->block_order[i], job->executed + i * job->warps);
    return 0;
}
