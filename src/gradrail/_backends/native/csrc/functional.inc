/* The two passes of _tensors/step_node.py, for float32 and float64. functional.c lists the data. */

#define ROOT(x) _Generic((x), float: sqrtf, double: sqrt)(x)

#define ADAM_NUMBERS                                                                        \
    const REAL f = (REAL)factor, b1 = (REAL)adam->b1, b2 = (REAL)adam->b2;                  \
    const REAL rest1 = (REAL)(1 - adam->b1), rest2 = (REAL)(1 - adam->b2);                  \
    const REAL eps_root = (REAL)adam->eps_root, eps = (REAL)adam->eps, rate = (REAL)adam->rate

TARGET static void NAME(adam)(void *const data[], const Adam *adam, double factor, size_t n) {
    const REAL *g = data[0], *m = data[1], *v = data[2], *p = data[3];
    REAL *new_p = data[4], *new_m = data[5], *new_v = data[6];
    ADAM_NUMBERS;
    INDEPENDENT
    for (size_t i = 0; i < n; i++) {
        const REAL x = g[i] * f, mean = m[i] * b1 + x * rest1, square = v[i] * b2 + x * rest2 * x;
        new_p[i] = p[i] + mean / (ROOT(square + eps_root) + eps) * rate;
        new_m[i] = mean;
        new_v[i] = square;
    }
}

TARGET static void NAME(adam_backward)(void *const data[], const Adam *adam, double factor, size_t n) {
    const REAL *g = data[0], *m = data[1], *v = data[2], *on_p = data[3], *on_m = data[4], *on_v = data[5];
    REAL *on_x = data[6], *on_old_m = data[7], *on_old_v = data[8];
    ADAM_NUMBERS;
    INDEPENDENT
    for (size_t i = 0; i < n; i++) {
        const REAL root = ROOT(v[i] + eps_root), size = root + eps, through = on_p[i] * rate / size;
        const REAL slope = through * (m[i] / size) / (2 * root);
        const REAL on_mean = on_m[i] + through, on_square = on_v[i] - ONLY_IF(-(int32_t)(root != 0), slope);
        on_x[i] = on_mean * rest1 + 2 * rest2 * (g[i] * f) * on_square;
        on_old_m[i] = on_mean * b1;
        on_old_v[i] = on_square * b2;
    }
}
