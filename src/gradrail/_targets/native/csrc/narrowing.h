/* Entries into and out of narrow formats, without branches. ../../narrowing.py states the same. */
#ifndef GRADRAIL_NARROWING_H
#define GRADRAIL_NARROWING_H

#include "formats.h"

#define STEPS 65536
#define SIGN_BIT 0x80000000u
#define INFINITE_BITS 0x7f800000u

static inline int32_t least(int32_t a, int32_t b) { return a < b ? a : b; }
static inline int32_t most(int32_t a, int32_t b) { return a > b ? a : b; }
static inline int32_t size_bits(float x) { return (int32_t)(bits_of_f32(x) & ~SIGN_BIT); }

static inline uint32_t mixed(uint32_t bits) {
    bits = (bits ^ bits >> 16) * 0x21f0aaadu;
    bits = (bits ^ bits >> 15) * 0x735a2d97u;
    return bits ^ bits >> 15;
}

static inline uint32_t key_for(double key, int64_t leaf) {
    return mixed(mixed((uint32_t)(int64_t)key + 1) + (uint32_t)leaf);
}

/* A register of dithers is scratch that has been written as other types. */
static inline int32_t half_at(const void *halves, size_t i) {
    uint16_t half;
    memcpy(&half, (const char *)halves + i * sizeof half, sizeof half);
    return half;
}

static inline void put_dithers(void *dithers, size_t pair, uint32_t bits) {
#if defined(__BYTE_ORDER__) && __BYTE_ORDER__ == __ORDER_BIG_ENDIAN__
    bits = bits << 16 | bits >> 16; /* the low half goes first */
#endif
    memcpy((char *)dithers + pair * sizeof bits, &bits, sizeof bits);
}

/* Half precision. A value's fine steps count from 0, with STEPS from one half to the next. */

static inline int32_t top_of(Format format) { return (format == BF16 ? 0x7f7f : 0x7bff) * STEPS; }

static inline int32_t steps_of(Format format, float x) {
    const int32_t size = size_bits(x), edge = (int32_t)F16_SMALLEST_NORMAL;
    if (format == BF16) return size;
    const int32_t normal = (least(most(size, edge), 0x47800000) - (int32_t)F16_REBIAS) << 3;
    const int32_t subnormal = (int32_t)(f32_of_bits((uint32_t)least(size, edge)) * 0x1p40f);
    return (int32_t)choose(size < edge, (uint32_t)subnormal, (uint32_t)normal);
}

static inline int32_t fine_of(Format format, float x) {
    const int32_t steps = least(steps_of(format, x), top_of(format) + STEPS / 2 - 1);
    return x < 0 ? -steps : steps;
}

/* The value of some steps with the sign bit of `sign`, unless `source` is NaN or inf. */
static inline float value_of(Format format, uint32_t steps, uint32_t sign, float source) {
    uint32_t size = steps;
    if (format == F16)
        size = choose(steps < 1u << 26, bits_of_f32((float)(int32_t)steps * 0x1p-40f), (steps >> 3) + F16_REBIAS);
    const int is_finite = size_bits(source) < (int32_t)INFINITE_BITS;
    return f32_of_bits(choose(is_finite, size | (sign & SIGN_BIT), bits_of_f32(source)));
}

static inline float value_of_fine(Format format, int32_t fine, float source) {
    return value_of(format, fine < 0 ? 0 - (uint32_t)fine : (uint32_t)fine, (uint32_t)fine, source);
}

/* The bits of a value that is rounded at random. A finite one does not become inf. */
static inline uint32_t rounded_bits(Format format, float x, int32_t dither) {
    const uint32_t bits = bits_of_f32(x);
    const int32_t size = size_bits(x);
    if (format == BF16) return (bits + choose(size < top_of(BF16), (uint32_t)dither, 0)) >> 16;
    const int32_t finite = (least(steps_of(F16, x), top_of(F16)) + dither) >> 16;
    /* inf and a quiet NaN keep the top of their significands. */
    const int32_t special = (size >> 13) - ((int32_t)(INFINITE_BITS >> 13) - 0x7c00);
    return (bits >> 16 & 0x8000u) | choose(size < (int32_t)INFINITE_BITS, (uint32_t)finite, (uint32_t)special);
}

static inline float rounded(Format format, float x, int32_t dither) {
    const uint16_t bits = (uint16_t)rounded_bits(format, x, dither);
    return format == BF16 ? widen_bf16(bits) : widen_f16(bits);
}

static inline float nearest(Format format, float x) {
    return value_of_fine(format, (fine_of(format, x) + STEPS / 2) & -STEPS, x);
}

static inline int32_t signed_byte(int32_t byte) { return (byte ^ 128) - 128; }

static inline float extended(Format format, float half, int32_t high, int32_t low) {
    /* A finite half needs no clamp, and the steps of any other are not used. */
    const uint32_t steps = (uint32_t)steps_of(format, half), remainder = (uint32_t)(signed_byte(high) * 256 + low);
    return value_of_fine(format, (int32_t)((half < 0 ? 0 - steps : steps) + remainder), half);
}

/* Blocks of codes */

#define PEAK (63.0f / 32)

/* By how much a float's bits are shifted for its root. */
typedef enum { SIGNED = 1, UNSIGNED = 2 } Root;

static inline uint32_t offset_of(Root root) { return (root == SIGNED ? 86u : 119u) << 23; }

/* `top` has the largest of a block's `size_bits`. */
static inline float scale_of(int32_t top, int has_a_negative) {
    const int32_t held = most(least(size_bits(f32_of_bits((uint32_t)top) * (1 / PEAK)), 253 << 23), 1 << 23);
    return f32_of_bits((uint32_t)(top > (int32_t)INFINITE_BITS ? top : held) | (has_a_negative ? SIGN_BIT : 0));
}

static inline float scale_in(const void *place) {
    float scale;
    memcpy(&scale, place, sizeof scale);
    return scale;
}

static inline int32_t code_of(Root root, float x, float inverse, int32_t dither, float old) {
    const uint32_t share = (uint32_t)least(size_bits(x * inverse), size_bits(PEAK));
    uint32_t fine = (share >> root) + offset_of(root);
    if (root == SIGNED) {
        /* A faint entry that is shrinking gets the dither that takes it toward 0. */
        const int is_fading = ((int32_t)fine < size_bits(6 * STEPS)) & (size_bits(x) < size_bits(old));
        dither = (int32_t)choose(is_fading, choose((int32_t)bits_of_f32(x) < 0, STEPS - 1, 0), (uint32_t)dither);
        fine = choose((int32_t)fine >= size_bits(2 * STEPS), fine | (bits_of_f32(x) & SIGN_BIT), 0);
    }
    const int32_t code = ((int32_t)f32_of_bits(fine) + dither) >> 16;
    return root == SIGNED ? code : most(code, x > 0);
}

static inline float share_of(Root root, int32_t code) {
    const uint32_t level = bits_of_f32((float)(root == SIGNED ? signed_byte(code) : code));
    const uint32_t size = (level + (16u << 23) - offset_of(root)) << root; /* the sign falls out */
    return f32_of_bits(level ? size | (root == SIGNED ? level & SIGN_BIT : 0) : 0);
}

#endif
