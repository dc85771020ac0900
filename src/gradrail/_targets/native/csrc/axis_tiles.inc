/* The instructions of tiles.inc in which an entry meets the value of its row or its column.
 *
 * A tile falls into runs. Where the last axis is the reduced one, all the entries of a run share one
 * `value`. Otherwise they have the adjacent `values`. */

#define FOR_RUNS(ON_ONE_VALUE, ON_MANY)                                                       \
    {                                                                                         \
        const Along along = job->alongs[op->s];                                               \
        const size_t width = along.inner == 1 ? along.length : along.inner;                   \
        size_t line = start / width, column = start % width;                                  \
        for (size_t done = 0, run; done < n; done += run, line++, column = 0) {               \
            run = width - column < n - done ? width - column : n - done;                      \
            if (along.inner == 1) {                                                           \
                double *value = along.values + line;                                          \
                ON_ONE_VALUE;                                                                 \
            } else {                                                                          \
                double *values = along.values + line / along.length * along.inner + column;   \
                INDEPENDENT                                                                   \
                for (size_t i = 0; i < run; i++) ON_MANY;                                     \
            }                                                                                 \
        }                                                                                     \
        break;                                                                                \
    }

case TILE_spread:
    FOR_RUNS(const REAL own = (REAL)*value; for (size_t i = 0; i < run; i++) out[done + i] = own,
             out[done + i] = (REAL)values[i])
case TILE_sum_along:
    FOR_RUNS(*value += NAME(total)(a + done, run), values[i] += a[done + i])
case TILE_max_along:
    FOR_RUNS(for (size_t i = 0; i < run; i++) *value = LARGER(*value, a[done + i]),
             values[i] = LARGER(values[i], a[done + i]))

#undef FOR_RUNS
