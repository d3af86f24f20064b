// Tiles of 64 rows in shared memory, and their products on tensor cores.
//
// A block of four warps computes 64 × 64 results, 16 rows for each warp. Hopper's `wgmma` and Ampere's
// `mma.sync` lay those out in registers in the same way, so only the two products differ.
//
// The host defines:
//   BFLOAT   1 for bf16, 0 for f16
//   PANELS   a row has up to 64 × PANELS numbers; the rest are taken as zeros
//   ALIGNED  1 if every row starts and ends on a multiple of 16 bytes

using u16 = unsigned short;
using u32 = unsigned int;
using u64 = unsigned long long;

#define FN __device__ __forceinline__
#define UNROLLED(i, count) _Pragma("unroll") for (int i = 0; i < (count); i++)

// A thread moves four chunks of a panel. Unrolling that is slow to compile if they are not aligned.
#define EACH_TURN(i) _Pragma("unroll (ALIGNED ? 4 : 1)") for (int i = 0; i < 4; i++)

#if BFLOAT
#define HALF "bf16"
#else
#define HALF "f16"
#endif

constexpr int THREADS = 128;
// In bytes. A panel is 64 rows of 64 numbers, and a tile is its panels one after the other.
constexpr u32 PANEL = 64 * 128, TILE = PANELS * PANEL;

// A thread's share of 64 × 64 results, and the same rounded to halves.
struct Sums { float at[32]; };
struct Halves { u32 pairs[16]; };

FN int lane() { return threadIdx.x % 32; }
FN int warp_row() { return threadIdx.x / 32 * 16; }

// `Sums::at[i]` lies in the thread's row `side(i)`, which is 0 or 1.
FN constexpr int side(int i) { return i / 2 % 2; }
FN int row_of(int side) { return warp_row() + lane() / 4 + 8 * side; }
FN int column_of(int i) { return i / 4 * 8 + lane() % 4 * 2 + i % 2; }

// Four neighbouring lanes share a row.
FN float row_sum(float x) {
    x += __shfl_xor_sync(~0u, x, 1);
    return x + __shfl_xor_sync(~0u, x, 2);
}
FN float row_max(float x) {
    x = fmaxf(x, __shfl_xor_sync(~0u, x, 1));
    return fmaxf(x, __shfl_xor_sync(~0u, x, 2));
}

FN u32 pack(float low, float high) {
    u32 pair;
    asm("cvt.rn." HALF "x2.f32 %0, %1, %2;" : "=r"(pair) : "f"(high), "f"(low));
    return pair;
}

FN float widen(u16 half) {
#if BFLOAT
    return __uint_as_float(u32(half) << 16);
#else
    float wide;
    asm("cvt.f32.f16 %0, %1;" : "=f"(wide) : "h"(half));
    return wide;
#endif
}

FN Halves rounded(const Sums& sums) {
    Halves halves;
    UNROLLED(i, 16) halves.pairs[i] = pack(sums.at[2 * i], sums.at[2 * i + 1]);
    return halves;
}

// Where a chunk of 8 numbers lies in a tile. This is `wgmma`'s 128-byte swizzle, which also spreads
// the rows of an `ldmatrix` over all the banks.
FN u32 chunk_at(u32 tile, int row, int chunk) {
    return tile + chunk / 8 * PANEL + row * 128 + (chunk % 8 ^ row % 8) * 16;
}

union Chunk {
    uint4 words;
    u16 numbers[8];
};

FN void store_shared(u32 at, uint4 words) {
    asm volatile("st.shared.v4.b32 [%0], {%1, %2, %3, %4};" ::"r"(at), "r"(words.x), "r"(words.y),
                 "r"(words.z), "r"(words.w) : "memory");
}

FN uint4 load_shared(u32 at) {
    uint4 words;
    asm volatile("ld.shared.v4.b32 {%0, %1, %2, %3}, [%4];"
                 : "=r"(words.x), "=r"(words.y), "=r"(words.z), "=r"(words.w) : "r"(at) : "memory");
    return words;
}

// Starts a copy of 16 bytes into shared memory. Unless `wanted`, it reads nothing and writes zeros.
FN void start_copy(u32 to, const void* from, bool wanted) {
    asm volatile("cp.async.cg.shared.global [%0], [%1], 16, %2;" ::"r"(to), "l"(from),
                 "r"(wanted ? 16 : 0) : "memory");
}

// Waits for the whole block's copies, and lets the tensor cores see them.
FN void finish_copies() {
    asm volatile("cp.async.wait_all;" ::: "memory");
#ifdef __CUDA_ARCH_FEAT_SM90_ALL
    asm volatile("fence.proxy.async.shared::cta;" ::: "memory");
#endif
    __syncthreads();
}

// A matrix in global memory. Its methods touch nothing outside `rows` and `columns`.
template <class Half> struct Matrix {
    Half* start;
    u32 pitch;
    int rows, columns;

    FN Half* address(int row, int chunk) const { return start + (row * pitch + 8 * chunk); }
    FN bool has(int row, int chunk) const { return row < rows && 8 * chunk < columns; }

    FN Chunk read(int row, int chunk) const {
        Chunk found = {};
        if (ALIGNED) {
            if (has(row, chunk)) found.words = *reinterpret_cast<const uint4*>(address(row, chunk));
        } else if (row < rows) {
            UNROLLED(i, 8) if (8 * chunk + i < columns) found.numbers[i] = address(row, chunk)[i];
        }
        return found;
    }

    FN void write(int row, int chunk, Chunk given) const {
        if (ALIGNED) {
            if (has(row, chunk)) *reinterpret_cast<uint4*>(address(row, chunk)) = given.words;
        } else if (row < rows) {
            UNROLLED(i, 8) if (8 * chunk + i < columns) address(row, chunk)[i] = given.numbers[i];
        }
    }

    // The block starts to copy the 64 rows from `first` on into `tile`.
    FN void load(u32 tile, int first) const {
        EACH_TURN(turn) UNROLLED(panel, PANELS) {
            const int row = 16 * turn + threadIdx.x / 8, chunk = 8 * panel + threadIdx.x % 8;
            const u32 to = chunk_at(tile, row, chunk);
            if (ALIGNED) {
                start_copy(to, address(first + row, chunk), has(first + row, chunk));
            } else {
                store_shared(to, read(first + row, chunk).words);
            }
        }
    }

    // The block writes the 64 rows from `first` on, with each side times its factor. They pass
    // through `tile`, so that the stores are whole chunks.
    FN void store(u32 tile, int first, const Sums (&sums)[PANELS], float upper, float lower) const {
        UNROLLED(panel, PANELS) UNROLLED(pair, 16) {
            const float factor = pair % 2 ? lower : upper, *from = &sums[panel].at[2 * pair];
            const u32 to = chunk_at(tile, row_of(pair % 2), 8 * panel + pair / 2) + lane() % 4 * 4;
            asm volatile("st.shared.b32 [%0], %1;" ::"r"(to), "r"(pack(from[0] * factor, from[1] * factor))
                         : "memory");
        }
        __syncwarp();
        EACH_TURN(turn) UNROLLED(panel, PANELS) {
            const int row = warp_row() + 4 * turn + lane() / 8, chunk = 8 * panel + lane() % 8;
            write(first + row, chunk, {load_shared(chunk_at(tile, row, chunk))});
        }
    }
};

// The products may run in the background, and end in the order in which they started:
//   start_scores(sums, a, b)   sums = a × bᵀ, of two tiles
//   start_mixing(sums, a, b)   sums += a × b, of registers and a tile
//   finish<N>(sums)            waits for all but the last N, which `sums` must not be among

#ifdef __CUDA_ARCH_FEAT_SM90_ALL

#define FOUR(s, i) "+f"(s.at[i]), "+f"(s.at[i + 1]), "+f"(s.at[i + 2]), "+f"(s.at[i + 3])
#define ALL(s) FOUR(s, 0), FOUR(s, 4), FOUR(s, 8), FOUR(s, 12), FOUR(s, 16), FOUR(s, 20), FOUR(s, 24), FOUR(s, 28)
#define WGMMA                                                                      \
    "wgmma.mma_async.sync.aligned.m64n64k16.f32." HALF "." HALF                    \
    " {%0, %1, %2, %3, %4, %5, %6, %7, %8, %9, %10, %11, %12, %13, %14, %15, %16," \
    " %17, %18, %19, %20, %21, %22, %23, %24, %25, %26, %27, %28, %29, %30, %31}, "

// The address, 1,024 bytes from each eight rows to the next, and the 128-byte swizzle.
FN u64 descriptor(u32 address) { return address % 0x40000 / 16 | 64ull << 16 | 64ull << 32 | 1ull << 62; }

FN void begin_group() { asm volatile("wgmma.fence.sync.aligned;" ::: "memory"); }
FN void end_group() { asm volatile("wgmma.commit_group.sync.aligned;" ::: "memory"); }

// Keeps the compiler from moving a use of `sums` across this point.
FN void pin(Sums& sums) { asm volatile("" : ALL(sums)::"memory"); }

FN void start_scores(Sums& sums, u32 a, u32 b) {
    const u64 from_a = descriptor(a), from_b = descriptor(b);
    begin_group();
    UNROLLED(k, 4 * PANELS) {
        const u32 offset = (k / 4 * PANEL + k % 4 * 32) / 16;
        asm volatile("{ .reg .pred add; setp.ne.b32 add, %34, 0; " WGMMA "%32, %33, add, 1, 1, 0, 0; }"
                     : ALL(sums) : "l"(from_a + offset), "l"(from_b + offset), "r"(k));
    }
    end_group();
}

FN void start_mixing(Sums (&sums)[PANELS], Halves a, u32 b) {
    const u64 from_b = descriptor(b);
    UNROLLED(panel, PANELS) pin(sums[panel]);
    UNROLLED(i, 16) asm volatile("" : "+r"(a.pairs[i]));
    begin_group();
    UNROLLED(k, 4) UNROLLED(panel, PANELS) {
        const u32* pairs = &a.pairs[4 * k];
        asm volatile(WGMMA "{%32, %33, %34, %35}, %36, 1, 1, 1, 1;"
                     : ALL(sums[panel])
                     : "r"(pairs[0]), "r"(pairs[1]), "r"(pairs[2]), "r"(pairs[3]),
                       "l"(from_b + (panel * PANEL + k * 16 * 128) / 16));
    }
    end_group();
}

template <int LATER> FN void finish(Sums& sums) {
    asm volatile("wgmma.wait_group.sync.aligned %0;" ::"n"(LATER) : "memory");
    pin(sums);
}

#else

#define LDMATRIX(kind, to, at)                                                            \
    asm volatile("ldmatrix.sync.aligned.m8n8.x4" kind ".shared.b16 {%0, %1, %2, %3}, [%4];" \
                 : "=r"(to[0]), "=r"(to[1]), "=r"(to[2]), "=r"(to[3]) : "r"(at) : "memory")

// 16 × 16 × 16, as two halves.
FN void mma(float* sums, const u32* a, const u32* b) {
    UNROLLED(half, 2) {
        float* d = &sums[4 * half];
        asm("mma.sync.aligned.m16n8k16.row.col.f32." HALF "." HALF ".f32"
            " {%0, %1, %2, %3}, {%4, %5, %6, %7}, {%8, %9}, {%0, %1, %2, %3};"
            : "+f"(d[0]), "+f"(d[1]), "+f"(d[2]), "+f"(d[3])
            : "r"(a[0]), "r"(a[1]), "r"(a[2]), "r"(a[3]), "r"(b[2 * half]), "r"(b[2 * half + 1]));
    }
}

FN void start_scores(Sums& sums, u32 a, u32 b) {
    sums = {};
    UNROLLED(k, 4 * PANELS) {
        u32 from_a[4], from_b[4];
        LDMATRIX("", from_a, chunk_at(a, warp_row() + lane() % 16, 2 * k + lane() / 16));
        UNROLLED(n, 4) {
            LDMATRIX("", from_b, chunk_at(b, 16 * n + lane() / 16 * 8 + lane() % 8, 2 * k + lane() / 8 % 2));
            mma(&sums.at[8 * n], from_a, from_b);
        }
    }
}

FN void start_mixing(Sums (&sums)[PANELS], Halves a, u32 b) {
    UNROLLED(k, 4) UNROLLED(n, 4 * PANELS) {
        u32 from_b[4];
        LDMATRIX(".trans", from_b, chunk_at(b, 16 * k + lane() % 16, 2 * n + lane() / 16));
        mma(&sums[n / 4].at[n % 4 * 8], &a.pairs[4 * k], from_b);
    }
}

template <int LATER> FN void finish(Sums&) {}

#endif

template <int LATER> FN void finish(Sums (&sums)[PANELS]) { UNROLLED(panel, PANELS) finish<LATER>(sums[panel]); }
