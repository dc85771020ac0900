/* Instantiates loops.inc for every format, under the settings that kernels.c has for one ISA. */

#include "packing.inc"

#define FORMAT f32
#define STORED float
#define BITS int32_t
#define LARGEST_BITS INT32_MAX
#define REAL float
#define WIDEN(x) (x)
#define NARROW(x) (x)
#define IS_A_WORKING_FORMAT
#include "loops.inc"

#define FORMAT f64
#define STORED double
#define BITS int64_t
#define LARGEST_BITS INT64_MAX
#define REAL double
#define WIDEN(x) (x)
#define NARROW(x) (x)
#define IS_A_WORKING_FORMAT
#include "loops.inc"

#define FORMAT bf16
#define STORED uint16_t
#define BITS int16_t
#define LARGEST_BITS INT16_MAX
#define REAL float
#define WIDEN widen_bf16
#define NARROW narrow_bf16
#include "loops.inc"

#define FORMAT f16
#define STORED uint16_t
#define BITS int16_t
#define LARGEST_BITS INT16_MAX
#define REAL float
#define WIDEN widen_f16
#define NARROW narrow_f16
#include "loops.inc"

#include "bf16_pairs.inc"

/* `hot` names the version of the two loops that nearly all the time goes to. */
#define ROW(format, hot, working)                                                       \
    {JOIN(squares, hot, ISA),   JOIN(absolutes, format, ISA), JOIN(peak, format, ISA),  \
     JOIN(powers, format, ISA), JOIN(exceeds, format, ISA),   JOIN(clamp, format, ISA), \
     JOIN(scale, hot, ISA),     JOIN(tiles, working, ISA)}

static Kernels JOIN(kernels, for, ISA)[FORMATS] = {ROW(f32, f32, f32), ROW(f64, f64, f64),
                                                   ROW(bf16, pairs, f32), ROW(f16, f16, f32)};

#undef ROW
#undef ISA
#undef MOST_STREAMS
#undef TARGET
#undef PACKS_BY_HAND
#undef VECTOR_BYTES
#undef FETCHES_TILES
