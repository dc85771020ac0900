/* The formats of entries, and branch-free conversions that compilers can vectorize. */
#ifndef GRADRAIL_FORMATS_H
#define GRADRAIL_FORMATS_H

#include <stdint.h>
#include <string.h>

/* Only a program's state has those after FORMATS. SCALES is one float32 for each CODE_BLOCK entries. */
typedef enum { F32, F64, BF16, F16, FORMATS, U8 = FORMATS, SCALES } Format;

#define CODE_BLOCK 128

static inline size_t format_size(Format format) {
    static const uint8_t sizes[] = {[F32] = 4, [F64] = 8, [BF16] = 2, [F16] = 2, [U8] = 1, [SCALES] = 4};
    return sizes[format];
}

static inline size_t bytes_of(Format format, size_t entries) {
    return (format == SCALES ? entries / CODE_BLOCK : entries) * format_size(format);
}

static inline float f32_of_bits(uint32_t bits) {
    float value;
    memcpy(&value, &bits, sizeof value);
    return value;
}

static inline uint32_t bits_of_f32(float value) {
    uint32_t bits;
    memcpy(&bits, &value, sizeof bits);
    return bits;
}

static inline uint32_t choose(int condition, uint32_t yes, uint32_t no) {
    uint32_t mask = 0u - (uint32_t)condition;
    return (yes & mask) | (no & ~mask);
}

/* A value if the mask is all ones, and 0 if it is 0, whatever the value. */
#define ONLY_IF(mask, value) _Generic((value), float: only_f32, double: only_f64)(mask, value)

static inline float only_f32(int64_t mask, float value) {
    return f32_of_bits(bits_of_f32(value) & (uint32_t)mask);
}

static inline double only_f64(int64_t mask, double value) {
    int64_t bits;
    memcpy(&bits, &value, sizeof bits);
    bits &= mask;
    memcpy(&value, &bits, sizeof value);
    return value;
}

/* A NaN from elsewhere may have low bits, which rounding would carry into its sign. */
static inline float without_payload(float value) {
    return f32_of_bits(choose(value != value, 0x7fc00000u, bits_of_f32(value)));
}

static inline float widen_bf16(uint16_t stored) { return f32_of_bits((uint32_t)stored << 16); }

/* Rounds to nearest even. A NaN computed from bf16 has no low bits, so it cannot carry. */
static inline uint32_t rounded_for_bf16(float value) {
    uint32_t bits = bits_of_f32(value);
    return bits + 0x7fffu + ((bits >> 16) & 1u);
}

static inline uint16_t narrow_bf16(float value) { return (uint16_t)(rounded_for_bf16(value) >> 16); }

#define F16_REBIAS ((127u - 15u) << 23)
#define F16_SMALLEST_NORMAL ((127u - 14u) << 23)

static inline float widen_f16(uint16_t stored) {
    uint32_t size = stored & 0x7fffu, shifted = size << 13;
    uint32_t normal = shifted + choose(size >= 0x7c00u, 2 * F16_REBIAS, F16_REBIAS);
    float subnormal = f32_of_bits(shifted + F16_SMALLEST_NORMAL) - f32_of_bits(F16_SMALLEST_NORMAL);
    uint32_t sign = (uint32_t)(stored & 0x8000u) << 16;
    return f32_of_bits(sign | choose(size < 0x0400u, bits_of_f32(subnormal), normal));
}

static inline uint16_t narrow_f16(float value) {
    uint32_t bits = bits_of_f32(value), size = bits & 0x7fffffffu;
    uint32_t normal = (size - F16_REBIAS + 0xfffu + ((size >> 13) & 1u)) >> 13;
    /* Floats just above 0.5 are spaced like fp16's subnormals, so the addition does the rounding. */
    uint32_t subnormal = bits_of_f32(f32_of_bits(size) + 0.5f) - bits_of_f32(0.5f);
    uint32_t finite = choose(size < F16_SMALLEST_NORMAL, subnormal, normal);
    uint32_t special = choose(size > 0x7f800000u, 0x7e00u, 0x7c00u);
    return (uint16_t)(((bits >> 16) & 0x8000u) | choose(size >= 0x47800000u, special, finite));
}

#endif
