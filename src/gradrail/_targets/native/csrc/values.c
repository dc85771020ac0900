/* The steps of a program on single values, all in float64. */
#include <math.h>

#include "program.h"

static double power(double base, double exponent) {
    return exponent == 0.5 ? sqrt(base) : exponent == 1 ? base : pow(base, exponent);
}

static void round_to(Type type, double *x, Word n) {
    for (Word i = 0; type == AS_FLOAT32 && i < n; i++) x[i] = (float)x[i];
    for (Word i = 0; type == AS_INT64 && i < n; i++) x[i] = trunc(x[i]);
    for (Word i = 0; type == AS_BOOL && i < n; i++) x[i] = x[i] != 0;
}

/* Takes the place of VALUE_pow, whose own loop would compute each power anew. */
#define POWERS (-1)

#define OPERAND(k) arena[step->operands[k].value + i * step->operands[k].stride]
#define A OPERAND(0)
#define B OPERAND(1)
#define C OPERAND(2)

#define MATH(name) name
#define EACH(name, expression)                  \
    case VALUE_##name:                          \
        for (Word i = 0; i < n; i++) {          \
            const double x = A, y = B, z = C;   \
            (void)y, (void)z;                   \
            out[i] = (expression);              \
        }                                       \
        break;

#define FOLD(name, first, expression)                     \
    case VALUE_##name:                                    \
        *out = (first);                                   \
        for (Word i = 0; i < n; i++) *out = (expression); \
        return 1

int run_step(const Step *shared, double *arena) {
    const Step own = *shared, *step = &own; /* which the compiler knows not to overlap the arena */
    const Word n = step->length;
    double *out = arena + step->result;
    switch (step->operation == VALUE_pow ? POWERS : step->operation) {
        ELEMENTWISE(EACH)
        FOLD(sum, 0, *out + A);
        FOLD(amax, -INFINITY, isnan(*out) || *out > A ? *out : A);
        FOLD(amin, INFINITY, isnan(*out) || *out < A ? *out : A);
        FOLD(any, 0, *out != 0 || A != 0);
        FOLD(all, 1, *out != 0 && A != 0);
    case POWERS: {
        /* Most leaves have the same count of steps, so the last power is usually the next. */
        double base = NAN, exponent = NAN, result = NAN;
        for (Word i = 0; i < n; i++) {
            if (A != base || B != exponent || base == 0) result = power(base = A, exponent = B);
            out[i] = result;
        }
        break;
    }
    case VALUE_gather: /* from the first operand, whose length is the second's stride */
        for (Word i = 0; i < n; i++) {
            double index = arena[step->operands[1].value + i];
            int is_within = index >= 0 && index < (double)step->operands[1].stride;
            out[i] = is_within ? arena[step->operands[0].value + (Word)index] : NAN;
            if (!is_within && holds(arena, step->operands[2].value)) return 0;
        }
        break;
    case VALUE_require:
        return !holds(arena, step->operands[1].value) || holds(arena, step->operands[0].value);
    default: return 0;
    }
    round_to((Type)step->type, out, n);
    return (step->operation != VALUE_mul && step->operation != VALUE_pow) || are_exact(step->type, out, n);
}
