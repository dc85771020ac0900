/* Entries into and out of narrow formats, without branches. ../../narrowing.py states the same. */
#ifndef GRADRAIL_NARROWING_H
#define GRADRAIL_NARROWING_H

#include <math.h>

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

/* Half precision. A value's fine steps count from 0, with STEPS from one half to the next. */

static inline int32_t top_of(Format format) { return (format == BF16 ? 0x7f7f : 0x7bff) * STEPS; }

static inline int32_t fine_of(Format format, float x) {
    int32_t steps = size_bits(x);
    if (format == F16) {
        const int32_t edge = (int32_t)F16_SMALLEST_NORMAL;
        const int32_t normal = (least(most(steps, edge), 0x47800000) - (int32_t)F16_REBIAS) << 3;
        const int32_t subnormal = (int32_t)(f32_of_bits((uint32_t)least(steps, edge)) * 0x1p40f);
        steps = (int32_t)choose(steps < edge, (uint32_t)subnormal, (uint32_t)normal);
    }
    steps = least(steps, top_of(format) + STEPS / 2 - 1);
    return bits_of_f32(x) & SIGN_BIT ? -steps : steps;
}

/* The value of some fine steps, unless `source` is NaN or inf. */
static inline float value_of(Format format, int32_t fine, float source) {
    const int32_t steps = fine < 0 ? -fine : fine;
    uint32_t size = (uint32_t)steps;
    if (format == F16) size = choose(steps < 1 << 26, bits_of_f32((float)steps * 0x1p-40f), (size >> 3) + F16_REBIAS);
    const int is_finite = size_bits(source) < (int32_t)INFINITE_BITS;
    return f32_of_bits(choose(is_finite, size | ((uint32_t)fine & SIGN_BIT), bits_of_f32(source)));
}

static inline float rounded(Format format, float x, float dither) {
    const int32_t fine = fine_of(format, x) + (int32_t)dither;
    return value_of(format, most(least(fine, top_of(format)), -top_of(format)) & -STEPS, x);
}

static inline int32_t byte_of(Format format, int shift, float x) {
    return (int32_t)choose(size_bits(x) < (int32_t)INFINITE_BITS, (uint32_t)fine_of(format, x) >> shift & 255, 0);
}

static inline int32_t signed_byte(float byte) { return ((int32_t)byte ^ 128) - 128; }

static inline float extended(Format format, float half, float high, float low) {
    return value_of(format, fine_of(format, half) + signed_byte(high) * 256 + (int32_t)low, half);
}

/* Blocks of codes */

#define SIGNED_LEVELS (127.0f * 127)
#define UNSIGNED_LEVELS (255.0f * 255 * 255 * 255)

/* `top` has the largest of a block's `size_bits`. */
static inline float scale_of(int32_t top, int has_a_negative) {
    const int32_t size = top > (int32_t)INFINITE_BITS ? top : most(least(top, 253 << 23), 1 << 23);
    return f32_of_bits((uint32_t)size | (has_a_negative ? SIGN_BIT : 0));
}

/* From 0 to 1, even for NaN. */
static inline float share_of(float x, float inverse) {
    return f32_of_bits((uint32_t)least(size_bits(x * inverse), 127 << 23));
}

static inline float chance_of(float dither) { return (dither + 0.5f) / STEPS; }

static inline int32_t signed_code(float x, float inverse, float dither) {
    const float level = share_of(x, inverse) * SIGNED_LEVELS;
    const int32_t code = least((int32_t)sqrtf(level), 126);
    const float low = (float)code;
    const int32_t size = code + ((code > 0) & ((2 * low + 1) * chance_of(dither) < level - low * low));
    return (x < 0 ? -size : size) & 255;
}

static inline float fourth_power(float x) { return (x * x) * (x * x); }

static inline int32_t unsigned_code(float x, float inverse, float dither) {
    const float level = share_of(x, inverse) * UNSIGNED_LEVELS;
    const int32_t code = least((int32_t)sqrtf(sqrtf(level)), 254);
    const float below = fourth_power((float)code), above = fourth_power((float)code + 1);
    return most(code + ((above - below) * chance_of(dither) < level - below), x > 0);
}

static inline float signed_share(float code) {
    const float level = (float)signed_byte(code);
    return level * fabsf(level) * (float)(1.0 / (127 * 127));
}

static inline float unsigned_share(float code) {
    return fourth_power(code) * (float)(1 / (255.0 * 255 * 255 * 255));
}

#endif
