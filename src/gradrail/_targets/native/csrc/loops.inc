/* The loops of kernels.h for one format: plain C, written so that the compiler vectorizes it. */

#define NAME(kernel) JOIN(kernel, FORMAT, ISA)

#define RETURN_SUM(TERM)                                                      \
    double lanes[LANES] = {0}, rest = 0;                                      \
    FOR_BLOCKS(LANES) {                                                       \
        fetch_ahead((const STORED *)in + i, LANES * sizeof(STORED), STREAMS); \
        for (size_t j = 0; j < LANES; j++) lanes[j] += TERM(i + j);           \
    }                                                                         \
    for (size_t i = IN_BLOCKS(LANES); i < n; i++) rest += TERM(i);            \
    return sum_lanes(lanes) + rest

#define FOR_EACH(STEP)                                           \
    FOR_BLOCKS(2 * LANES) {                                      \
        fetch_ahead(x + i, 2 * LANES * sizeof(STORED), STREAMS); \
        INDEPENDENT                                              \
        for (size_t j = 0; j < 2 * LANES; j++) STEP(i + j);      \
    }                                                            \
    INDEPENDENT                                                  \
    for (size_t i = IN_BLOCKS(2 * LANES); i < n; i++) STEP(i)

#define ENTRY_OF(data, i) ((double)WIDEN(((const STORED *)(data))[i]))
#define SQUARE(i) (ENTRY_OF(in, i) * ENTRY_OF(in, i))
#define ABSOLUTE(i) fabs(ENTRY_OF(in, i))

TARGET static double NAME(squares)(const void *in, size_t n) { RETURN_SUM(SQUARE); }

TARGET static double NAME(absolutes)(const void *in, size_t n) { RETURN_SUM(ABSOLUTE); }

/* Without its sign, a float orders as its bits do, and NaN comes last. */
TARGET static double NAME(peak)(const void *in, size_t n) {
    BITS largest = 0;
    STORED stored;
    for (size_t i = 0; i < n; i++) {
        BITS bits;
        memcpy(&bits, (const STORED *)in + i, sizeof bits);
        bits &= LARGEST_BITS;
        largest = bits > largest ? bits : largest;
    }
    memcpy(&stored, &largest, sizeof stored);
    return WIDEN(stored);
}

TARGET static double NAME(powers)(const void *in, size_t n, double magnitude, double p) {
    double total = 0;
    for (size_t i = 0; i < n; i++) total += pow(ABSOLUTE(i) / magnitude, p);
    return total;
}

TARGET static int NAME(exceeds)(const void *in, size_t n, double low, double high) {
    const STORED *x = in;
    const REAL least = (REAL)low, most = (REAL)high;
    int lanes[2 * LANES] = {0}, found = 0;
#define COMPARE(k) lanes[(k) - i] |= (WIDEN(x[k]) < least) | (WIDEN(x[k]) > most)
    FOR_EACH(COMPARE);
    for (size_t j = 0; j < 2 * LANES; j++) found |= lanes[j];
    return found;
}

TARGET static void NAME(clamp)(void *out, const void *in, size_t n, double low, double high) {
    const STORED *x = in;
    STORED *y = out;
    const REAL least = (REAL)low, most = (REAL)high;
    const STORED stored_least = NARROW(least), stored_most = NARROW(most);
#define CLAMP(k)                                                     \
    do {                                                             \
        STORED raised = WIDEN(x[k]) < least ? stored_least : x[k];   \
        y[k] = WIDEN(x[k]) > most ? stored_most : raised;            \
    } while (0)
    FOR_EACH(CLAMP);
}

TARGET static void NAME(scale)(void *out, const void *in, size_t n, double first, double second) {
    const STORED *x = in;
    STORED *y = out;
    const REAL a = (REAL)first, b = (REAL)second;
#define SCALE(k) y[k] = NARROW(WIDEN(x[k]) * a * b)
    FOR_EACH(SCALE);
}

#ifdef IS_A_WORKING_FORMAT
#include "tiles.inc"
#undef IS_A_WORKING_FORMAT
#endif

#undef NAME
#undef FORMAT
#undef STORED
#undef BITS
#undef LARGEST_BITS
#undef REAL
#undef WIDEN
#undef NARROW
