/* The interpreter's cases for narrow formats. Some of their registers hold no REAL: bytes are bytes,
 * dithers have 16 bits, and a scale is one float. No result shares a register with an operand. */

/* A chunk starts at `at`, and has `m` entries. */
#define FOR_CHUNKS for (size_t at = 0, m; m = n == TILE || n - at > CHUNK ? CHUNK : n - at, at < n; at += CHUNK)

/* In `expression`, `p` and `q` are the entries of two registers of integers with so many bytes. A
 * size of 0 stands for no such register, and in the result for a REAL. */
#define ON_THE_TILE(size, first, p_size, second, q_size, expression)                               \
    FOR_CHUNKS {                                                                                   \
        int32_t ps[CHUNK], qs[CHUNK], results[CHUNK];                                              \
        if (p_size) JOIN(unpack, chunk, ISA)(ps, (const char *)(first) + at * p_size, p_size, m);  \
        if (q_size) JOIN(unpack, chunk, ISA)(qs, (const char *)(second) + at * q_size, q_size, m); \
        INDEPENDENT                                                                                \
        for (size_t j = 0; j < m; j++) {                                                           \
            const size_t i = at + j;                                                               \
            const int32_t p = p_size ? ps[j] : 0, q = q_size ? qs[j] : 0;                          \
            (void)p, (void)q;                                                                      \
            if (size) results[j] = (int32_t)(expression);                                          \
            if (!size) out[i] = (REAL)(expression);                                                \
        }                                                                                          \
        if (size) JOIN(pack, chunk, ISA)((char *)out + at * size, results, size, m);               \
    }

#define NARROW_CASE(name, ...) \
    case TILE_##name: ON_THE_TILE(__VA_ARGS__) break

#define HALF_CASES(name, format)                                                        \
    NARROW_CASE(rounded_##name, 0, b, 2, c, 0, rounded(format, (float)a[i], p));        \
    NARROW_CASE(rounded_##name##_stored, 2, b, 2, c, 0, rounded_bits(format, (float)a[i], p)); \
    NARROW_CASE(nearest_##name, 0, b, 0, c, 0, nearest(format, (float)a[i]));           \
    NARROW_CASE(high_##name, 1, b, 0, c, 0, fine_of(format, (float)a[i]) >> 8 & 255);   \
    NARROW_CASE(low_##name, 1, b, 0, c, 0, fine_of(format, (float)a[i]) & 255);         \
    NARROW_CASE(extended_##name, 0, b, 1, c, 1, extended(format, (float)a[i], p, q))

HALF_CASES(bf16, BF16);
HALF_CASES(f16, F16);
NARROW_CASE(nearest_bf16_stored, 2, b, 0, c, 0, bits_of_f32(nearest(BF16, (float)a[i])) >> 16);

case TILE_split_bf16: /* which also writes the two bytes, to `b` and `c` */
    FOR_CHUNKS {
        int32_t halves[CHUNK], highs[CHUNK], lows[CHUNK];
        for (size_t j = 0; j < m; j++) {
            const float x = (float)a[at + j];
            halves[j] = (int32_t)(bits_of_f32(nearest(BF16, x)) >> 16);
            highs[j] = fine_of(BF16, x) >> 8 & 255;
            lows[j] = fine_of(BF16, x) & 255;
        }
        JOIN(pack, chunk, ISA)((char *)out + 2 * at, halves, 2, m);
        JOIN(pack, chunk, ISA)(registers[op->b] + at, highs, 1, m);
        JOIN(pack, chunk, ISA)(registers[op->c] + at, lows, 1, m);
    }
    break;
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
        ON_THE_TILE(1, c, 2, c, 0, code_of(SIGNED, (float)a[i], inverse, p, (float)old[i]) & 255)
    } else {
        ON_THE_TILE(1, c, 2, c, 0, code_of(UNSIGNED, (float)a[i], inverse, p, 0))
    }
    break;
}
case TILE_decoded: {
    const float scale = scale_in(b);
    if (scale < 0) {
        ON_THE_TILE(0, a, 1, c, 0, share_of(SIGNED, p) * -scale)
    } else {
        ON_THE_TILE(0, a, 1, c, 0, share_of(UNSIGNED, p) * scale)
    }
    break;
}

#undef NARROW_CASE
#undef HALF_CASES
