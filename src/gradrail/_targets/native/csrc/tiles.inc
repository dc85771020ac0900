/* The interpreter of instructions on entries, for one working format: REAL is float or double.
 *
 * It takes a tile of entries through all the instructions before it starts the next. The tile stays
 * in the L1 cache, so memory is streamed once, however long the formula is. */

#define MATH(name) _Generic((REAL)0, float: name##f, double: name)

#define LOOP(expression)                         \
    INDEPENDENT                                  \
    for (size_t i = 0; i < n; i++) {             \
        const REAL x = a[i], y = b[i], z = c[i]; \
        (void)x, (void)y, (void)z;               \
        out[i] = (REAL)(expression);             \
    }

#define EACH(name, expression) \
    case TILE_##name: LOOP(expression) break;

#define EACH_UNLESS_BORROWED(name, expression)                    \
    case TILE_##name:                                             \
        if (NAME(borrowed)(BORROWED_##name, out, a, b, n)) break; \
        LOOP(expression) break;

#define CONVERT(format, To, From, expression)                    \
    case format:                                                 \
        INDEPENDENT                                              \
        for (size_t i = 0; i < n; i++) {                         \
            const From x = ((const From *)(const void *)a)[i];   \
            ((To *)(void *)out)[i] = (To)(expression);           \
        }                                                        \
        break

_Static_assert(TILE == 4 * LANES, "tile_sum takes four entries for each lane");

/* The sum of a few entries, or of their products with others, in float64. */
TARGET static ALWAYS_INLINE double NAME(tile_sum)(const REAL *a, const REAL *b, size_t n) {
#define TERM(i) (b ? (double)a[i] * b[i] : (double)a[i])
    double lanes[LANES], rest = 0;
    if (n == TILE) {
        for (size_t j = 0; j < LANES; j++)
            lanes[j] = (TERM(j) + TERM(j + LANES)) + (TERM(j + 2 * LANES) + TERM(j + 3 * LANES));
        return sum_lanes(lanes);
    }
    for (size_t i = n - n % LANES; i < n; i++) rest += TERM(i);
    if (n < LANES) return rest;
    for (size_t j = 0; j < LANES; j++) lanes[j] = TERM(j);
    for (size_t i = LANES; i + LANES <= n; i += LANES)
        for (size_t j = 0; j < LANES; j++) lanes[j] += TERM(i + j);
    return sum_lanes(lanes) + rest;
#undef TERM
}

#include "axis_tiles.inc"
#include "borrowed.inc"

TARGET static ALWAYS_INLINE void NAME(run_tile)(const Tiles *job, char *const *registers,
                                                const size_t *widths, const REAL *singles, size_t start,
                                                size_t n) {
    size_t fetched = FETCHES_TILES ? 0 : job->slots;
    for (const Instruction *op = job->first; op < job->end; op++) {
        /* One slot before each instruction. All at once would wait for each other, and not overlap
         * with the arithmetic. */
        if (fetched < job->slots) {
            fetch_tile(registers[fetched], widths[fetched]);
            fetched++;
        }
        REAL *out = (REAL *)registers[op->operation < TILE_norm ? op->result : 0];
        const REAL *a = (REAL *)registers[op->a], *b = (REAL *)registers[op->b];
        const REAL *c = (REAL *)registers[op->c], s = singles[op->s], t = singles[op->t];
        switch ((TileOperation)op->operation) {
            WITH_A_LOOP(EACH)
            BORROWED(EACH_UNLESS_BORROWED)
            EACH(fill, s)
            EACH(hold, (s > x ? s : x) > t ? t : (s > x ? s : x))
            EACH(scale, x * s * t)
            EACH(a_times_s, x * s)
            EACH(a_plus_s, x + s)
            EACH(a_over_s, x / s)
            EACH(a_at_least_s, (x != x) | (x > s) ? x : s)
            EACH(a_at_most_s, (x != x) | (x < s) ? x : s)
            EACH(as_plus_bt, x * s + y * t)
            EACH(as_plus_btc, x * s + y * t * z)
            EACH(a_over_root, x / (MATH(sqrt)(y + s) + t))
            EACH(a_over_root_plus_c, x / (MATH(sqrt)(y + s) + t) * singles[op->u] + z * singles[op->v])
            EACH(a_if_s, s != 0 ? x : 0)
            EACH(change, ONLY_IF(-(int64_t)(x != y), x - y))
#include "narrow_tiles.inc"
        case TILE_spread: NAME(along)(TILE_spread, &job->cursors[op->s], out, NULL, NULL, n); break;
        case TILE_sum_along: NAME(along)(TILE_sum_along, &job->cursors[op->s], NULL, a, NULL, n); break;
        case TILE_dot_along: NAME(along)(TILE_sum_along, &job->cursors[op->s], NULL, a, b, n); break;
        case TILE_max_along: NAME(along)(TILE_max_along, &job->cursors[op->s], NULL, a, NULL, n); break;
        case TILE_load:
            switch ((Format)job->formats[op->a]) {
                CONVERT(F32, REAL, float, x);
            case BF16: ON_THE_TILE(0, a, 2, c, 0, widen_bf16((uint16_t)p)) break;
            case F16: ON_THE_TILE(0, a, 2, c, 0, widen_f16((uint16_t)p)) break;
            default: break;
            }
            break;
        case TILE_store:
            switch ((Format)job->formats[op->result]) {
                CONVERT(F32, float, REAL, x);
                CONVERT(F64, double, REAL, x);
            case BF16: ON_THE_TILE(2, b, 0, c, 0, narrow_bf16(without_payload((float)a[i]))) break;
            case F16: ON_THE_TILE(2, b, 0, c, 0, narrow_f16((float)a[i])) break;
            case U8: memcpy(out, a, n); break;
            case SCALES: memcpy(out, a, sizeof(float)); break;
            default: break;
            }
            break;
        case TILE_narrow: /* to the format in place of `b` */
            switch ((Format)op->b) {
                CONVERT(F32, REAL, REAL, (float)x);
                CONVERT(BF16, REAL, REAL, widen_bf16(narrow_bf16(without_payload((float)x))));
                CONVERT(F16, REAL, REAL, widen_f16(narrow_f16((float)x)));
            default: break;
            }
            break;
        case TILE_norm: {
            const double p = job->singles[op->s];
            Norm *norm = &job->accumulators[op->result];
            /* A magnitude of 1 says that the total is a plain sum, as it is for any finite floats. */
            const double squares = sizeof(REAL) == 4 && p == 2 && norm->magnitude == 1 ? NAME(tile_sum)(a, a, n) : NAN;
            if (squares < INFINITY)
                norm->total += squares;
            else
                *norm = join_norms(*norm, norm_of_run(sizeof(REAL) == 8 ? F64 : F32, a, n, p), p);
            break;
        }
        case TILE_sum: job->accumulators[op->result].total += NAME(tile_sum)(a, NULL, n); break;
        case TILE_dot: job->accumulators[op->result].total += NAME(tile_sum)(a, b, n); break;
        case TILE_max: {
            double *top = &job->accumulators[op->result].total;
            for (size_t i = 0; i < n; i++) *top = LARGER(*top, a[i]);
            break;
        }
        case TILE_outside: {
            int found = 0;
            for (size_t i = 0; i < n; i++) found |= (a[i] < s) | (a[i] > t);
            if (found) job->accumulators[op->result].total = 1;
            break;
        }
        default: break;
        }
    }
    for (; fetched < job->slots; fetched++) fetch_tile(registers[fetched], widths[fetched]);
}

TARGET static void NAME(tiles)(const Tiles *job, size_t size) {
    _Alignas(64) REAL scratch[MOST_REGISTERS - MOST_SLOTS][TILE];
    REAL singles[MOST_SINGLES];
    char *registers[MOST_REGISTERS];
    size_t widths[MOST_SLOTS];
    for (size_t k = 0; k < job->single_count; k++) singles[k] = (REAL)job->singles[k];
    for (size_t k = 0; k < job->slots; k++) {
        registers[k] = job->data[k];
        widths[k] = job->data[k] ? bytes_of((Format)job->formats[k], TILE) : 0;
    }
    for (size_t k = 0; k < job->registers; k++) registers[MOST_SLOTS + k] = (char *)scratch[k];
    size_t start = job->start;
    for (; size >= TILE; size -= TILE, start += TILE) {
        NAME(run_tile)(job, registers, widths, singles, start, TILE);
        for (size_t k = 0; k < job->slots; k++)
            if (widths[k]) registers[k] += widths[k];
    }
    if (size) NAME(run_tile)(job, registers, widths, singles, start, size);
}

#undef MATH
#undef LOOP
#undef EACH
#undef EACH_UNLESS_BORROWED
#undef CONVERT
#undef FOR_CHUNKS
#undef ON_THE_TILE
