/* The instructions of tiles.inc in which an entry meets the value of its row or its column. */

/* On `run` entries. They share one value if the last axis is the reduced one, and otherwise they
 * have adjacent values. Given `b`, a sum is that of products. */
TARGET static ALWAYS_INLINE void NAME(along_run)(Word operation, Cursor *cursor, REAL *out, const REAL *a,
                                                 const REAL *b, size_t run) {
    double *values = cursor->values + (cursor->inner == 1 ? 0 : cursor->column);
    if (operation == TILE_spread && cursor->inner == 1) {
        const REAL own = (REAL)*values;
        for (size_t i = 0; i < run; i++) out[i] = own;
    } else if (operation == TILE_spread) {
        INDEPENDENT
        for (size_t i = 0; i < run; i++) out[i] = (REAL)values[i];
    } else if (operation == TILE_sum_along && cursor->inner == 1) {
        *values += NAME(tile_sum)(a, b, run);
    } else if (operation == TILE_sum_along) {
        INDEPENDENT
        for (size_t i = 0; i < run; i++) values[i] += b ? (double)a[i] * b[i] : (double)a[i];
    } else if (cursor->inner == 1) {
        for (size_t i = 0; i < run; i++) *values = LARGER(*values, a[i]);
    } else {
        for (size_t i = 0; i < run; i++) values[i] = LARGER(values[i], a[i]);
    }
    advance(cursor, run);
}

/* Most tiles lie within one line of their leaf, and so get loops of a known length. */
TARGET static ALWAYS_INLINE void NAME(along)(Word operation, Cursor *cursor, REAL *out, const REAL *a,
                                             const REAL *b, size_t n) {
    if (cursor->width - cursor->column >= n) {
        NAME(along_run)(operation, cursor, out, a, b, n);
        return;
    }
    for (size_t done = 0, run; done < n; done += run) {
        run = cursor->width - cursor->column < n - done ? cursor->width - cursor->column : n - done;
        NAME(along_run)(operation, cursor, out ? out + done : NULL, a ? a + done : NULL, b ? b + done : NULL, run);
    }
}
