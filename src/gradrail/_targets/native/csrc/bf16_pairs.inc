/* bf16's two hot loops on pairs of entries. The halves of a 32-bit word widen with one shift and
 * one mask, where single entries need shuffles that leave the loop slower than memory. */

#define BLOCK (2 * LANES)

/* A bf16 square has 16 bits, so a short float32 sum of them loses next to nothing. Where it leaves
 * float32's range, the float64 loop starts again. */
TARGET static double JOIN(squares, pairs, ISA)(const void *in, size_t n) {
    const uint16_t *x = in;
    double lanes[LANES] = {0};
    float low[LANES] = {0}, high[LANES] = {0};
    size_t blocks = 0, done = IN_BLOCKS(BLOCK);
    FOR_BLOCKS(BLOCK) {
        fetch_ahead(x + i, BLOCK * sizeof *x, STREAMS);
        for (size_t j = 0; j < LANES; j++) {
            uint32_t word;
            memcpy(&word, x + i + 2 * j, sizeof word);
            float a = f32_of_bits(word << 16), b = f32_of_bits(word & 0xffff0000u);
            low[j] += a * a;
            high[j] += b * b;
        }
        if (++blocks % 32 && blocks * BLOCK < done) continue;
        for (size_t j = 0; j < LANES; j++) {
            lanes[j] += low[j] + high[j];
            low[j] = high[j] = 0;
        }
    }
    double total = sum_lanes(lanes);
    if (!(total > 1e-24 && total < 1e300)) return JOIN(squares, bf16, ISA)(x, n);
    return done < n ? total + JOIN(squares, bf16, ISA)(x + done, n - done) : total;
}

TARGET static void JOIN(scale, pairs, ISA)(void *out, const void *in, size_t n, double first,
                                           double second) {
    const uint16_t *x = in;
    uint16_t *y = out;
    const float a = (float)first;
    const size_t done = second == 1 ? IN_BLOCKS(BLOCK) : 0;
    if (done) FOR_BLOCKS(BLOCK) {
        fetch_ahead(x + i, BLOCK * sizeof *x, STREAMS);
        INDEPENDENT
        for (size_t j = 0; j < LANES; j++) {
            uint32_t word;
            memcpy(&word, x + i + 2 * j, sizeof word);
            uint32_t low = rounded_for_bf16(f32_of_bits(word << 16) * a);
            uint32_t high = rounded_for_bf16(f32_of_bits(word & 0xffff0000u) * a);
            word = (high & 0xffff0000u) | (low >> 16);
            memcpy(y + i + 2 * j, &word, sizeof word);
        }
    }
    JOIN(scale, bf16, ISA)(y + done, x + done, n - done, first, second);
}

#undef BLOCK
