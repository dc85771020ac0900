/* The interpreter's cases for narrow formats. Some of their registers hold no REAL: bytes are bytes,
 * dithers have 16 bits, and a scale is one float. No result shares a register with an operand. */

#define ON_THE_TILE(Type, expression) \
    INDEPENDENT                       \
    for (size_t i = 0; i < n; i++) ((Type *)(void *)out)[i] = (Type)(expression)

#define NARROW_CASE(name, Type, expression) \
    case TILE_##name: ON_THE_TILE(Type, expression); break

#define BYTE_OF(bytes) ((const uint8_t *)(bytes))[i]

#define HALF_CASES(name, format)                                                      \
    NARROW_CASE(rounded_##name, REAL, rounded(format, (float)a[i], dither_at(b, i))); \
    NARROW_CASE(nearest_##name, REAL, nearest(format, (float)a[i]));                  \
    NARROW_CASE(high_##name, uint8_t, fine_of(format, (float)a[i]) >> 8);             \
    NARROW_CASE(low_##name, uint8_t, fine_of(format, (float)a[i]));                   \
    NARROW_CASE(extended_##name, REAL, extended(format, (float)a[i], BYTE_OF(b), BYTE_OF(c)))

HALF_CASES(bf16, BF16);
HALF_CASES(f16, F16);
NARROW_CASE(rounded_bf16_stored, uint16_t, rounded_bits(BF16, (float)a[i], dither_at(b, i)));
NARROW_CASE(rounded_f16_stored, uint16_t, rounded_bits(F16, (float)a[i], dither_at(b, i)));
NARROW_CASE(nearest_bf16_stored, uint16_t, bits_of_f32(nearest(BF16, (float)a[i])) >> 16);

case TILE_dither: {
    const uint32_t key = job->keys[op->s];
    for (uint32_t i = 0; i < TILE / 2; i++) put_dithers(out, i, mixed(((uint32_t)(start / 2) + i) ^ key));
    break;
}
case TILE_block_scale: {
    int32_t positive = 0;
    uint32_t negative = SIGN_BIT;
    for (size_t i = 0; i < n; i++) {
        const uint32_t bits = bits_of_f32((float)a[i]);
        positive = most(positive, (int32_t)bits);
        negative = negative > bits ? negative : bits;
    }
    const float scale = scale_of(most(positive, (int32_t)(negative - SIGN_BIT)), negative > SIGN_BIT);
    memcpy(out, &scale, sizeof scale);
    break;
}
case TILE_encoded: {
    const float scale = scale_in(b), inverse = 1 / scale;
    const REAL *old = (REAL *)registers[op->d];
    if (scale < 0) {
        ON_THE_TILE(uint8_t, code_of(SIGNED, (float)a[i], inverse, dither_at(c, i), (float)old[i]));
    } else {
        ON_THE_TILE(uint8_t, code_of(UNSIGNED, (float)a[i], inverse, dither_at(c, i), 0));
    }
    break;
}
case TILE_decoded: {
    const float scale = scale_in(b);
    if (scale < 0) {
        ON_THE_TILE(REAL, share_of(SIGNED, BYTE_OF(a)) * -scale);
    } else {
        ON_THE_TILE(REAL, share_of(UNSIGNED, BYTE_OF(a)) * scale);
    }
    break;
}

#undef ON_THE_TILE
#undef NARROW_CASE
#undef BYTE_OF
#undef HALF_CASES
