/* The steps of a program on single values, all in float64. */
#include <math.h>

#include "program.h"

static double power(double base, double exponent) {
    return exponent == 0.5 ? sqrt(base) : exponent == 1 ? base : pow(base, exponent);
}

/* With the sign of the divisor, as in torch. */
static double remainder_of(double a, double b) {
    double rest = fmod(a, b);
    return rest != 0 && (rest < 0) != (b < 0) ? rest + b : rest;
}

static void round_to(Type type, double *x, Word n) {
    for (Word i = 0; type == AS_FLOAT32 && i < n; i++) x[i] = (float)x[i];
    for (Word i = 0; type == AS_INT64 && i < n; i++) x[i] = trunc(x[i]);
    for (Word i = 0; type == AS_BOOL && i < n; i++) x[i] = x[i] != 0;
}

#define OPERAND(k) arena[step->operands[k].value + i * step->operands[k].stride]
#define A OPERAND(0)
#define B OPERAND(1)
#define C OPERAND(2)

#define EACH(name, expression)                              \
    case VALUE_##name:                                      \
        for (Word i = 0; i < n; i++) out[i] = (expression); \
        break

#define FOLD(name, first, expression)                     \
    case VALUE_##name:                                    \
        *out = (first);                                   \
        for (Word i = 0; i < n; i++) *out = (expression); \
        return 1

int run_step(const Step *shared, double *arena) {
    const Step own = *shared, *step = &own; /* which the compiler knows not to overlap the arena */
    const Word n = step->length;
    double *out = arena + step->result;
    switch ((ValueOperation)step->operation) {
        EACH(copy, A);
        EACH(add, A + B);
        EACH(sub, A - B);
        EACH(mul, A * B);
        EACH(div, A / B);
        EACH(remainder, remainder_of(A, B));
        EACH(maximum, isnan(A) || A > B ? A : B);
        EACH(minimum, isnan(A) || A < B ? A : B);
        EACH(lt, A < B);
        EACH(le, A <= B);
        EACH(eq, A == B);
        EACH(ne, A != B);
        EACH(logical_and, A != 0 && B != 0);
        EACH(logical_or, A != 0 || B != 0);
        EACH(logical_not, A == 0);
        EACH(where, A != 0 ? B : C);
        EACH(neg, -A);
        EACH(abs, fabs(A));
        EACH(sign, (A > 0) - (A < 0));
        EACH(sqrt, sqrt(A));
        EACH(exp, exp(A));
        EACH(log, log(A));
        EACH(log2, log2(A));
        EACH(cos, cos(A));
        EACH(tanh, tanh(A));
        EACH(floor, floor(A));
        EACH(ceil, ceil(A));
        EACH(trunc, trunc(A));
        EACH(isfinite, isfinite(A) != 0);
        EACH(isnan, isnan(A) != 0);
        FOLD(sum, 0, *out + A);
        FOLD(amax, -INFINITY, isnan(*out) || *out > A ? *out : A);
        FOLD(amin, INFINITY, isnan(*out) || *out < A ? *out : A);
        FOLD(any, 0, *out != 0 || A != 0);
        FOLD(all, 1, *out != 0 && A != 0);
    case VALUE_pow: {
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
    case VALUE_call:
    case VALUE_pass: return 0;
    }
    round_to((Type)step->type, out, n);
    return 1;
}
