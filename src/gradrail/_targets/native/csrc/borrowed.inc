/* Calls a vector function of SLEEF on a tile, for the current ISA and working format. */

#ifdef VECTOR_BYTES
/* Gives 0 if torch does not have the function. */
TARGET static int NAME(borrowed)(Borrowed name, REAL *out, const REAL *a, const REAL *b, size_t n) {
    typedef REAL Vector __attribute__((vector_size(VECTOR_BYTES)));
    const AnyFunction function = borrowed_functions[VECTOR_BYTES == 64][sizeof(REAL) == 8][name];
    const size_t width = VECTOR_BYTES / sizeof(REAL);
#define CALL(x, y) \
    (name == BORROWED_atan2 ? ((Vector(*)(Vector, Vector))function)(x, y) : ((Vector(*)(Vector))function)(x))
    if (!function) return 0;
    size_t i = 0;
    for (Vector x, y; i + width <= n; i += width) {
        memcpy(&x, a + i, sizeof x);
        memcpy(&y, b + i, sizeof y);
        x = CALL(x, y);
        memcpy(out + i, &x, sizeof x);
    }
    if (i < n) { /* The last few go the same way, so that a result does not depend on its place. */
        Vector x = {0}, y = {0};
        memcpy(&x, a + i, (n - i) * sizeof(REAL));
        memcpy(&y, b + i, (n - i) * sizeof(REAL));
        x = CALL(x, y);
        memcpy(out + i, &x, (n - i) * sizeof(REAL));
    }
    return 1;
#undef CALL
}
#else
static inline int NAME(borrowed)(Borrowed name, REAL *out, const REAL *a, const REAL *b, size_t n) {
    return (void)name, (void)out, (void)a, (void)b, (void)n, 0;
}
#endif
