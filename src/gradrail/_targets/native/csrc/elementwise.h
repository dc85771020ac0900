/* The loop of each operation in _program/operations.py, for tiles of entries and for scalars.
 *
 * `x`, `y` and `z` are the operands, and MATH picks a function of their precision. */
#ifndef GRADRAIL_ELEMENTWISE_H
#define GRADRAIL_ELEMENTWISE_H

#define ELEMENTWISE(X) WITH_A_LOOP(X) BORROWED(X)

#define WITH_A_LOOP(X)                                                                     \
    X(copy, x)                                                                             \
    X(add, x + y)                                                                          \
    X(sub, x - y)                                                                          \
    X(mul, x * y)                                                                          \
    X(div, x / y)                                                                          \
    X(pow, MATH(pow)(x, y))                                                                \
    X(remainder, WITH_THE_SIGN_OF(y, MATH(fmod)(x, y)))                                    \
    X(neg, -x)                                                                             \
    X(abs, MATH(fabs)(x))                                                                  \
    X(sign, (x > 0) - (x < 0))                                                             \
    X(sqrt, MATH(sqrt)(x))                                                                 \
    X(sigmoid, 1 / (1 + MATH(exp)(-x)))                                                    \
    X(relu, x < 0 ? 0 : x)                                                                 \
    X(reciprocal, 1 / x)                                                                   \
    X(floor, MATH(floor)(x))                                                               \
    X(ceil, MATH(ceil)(x))                                                                 \
    X(trunc, MATH(trunc)(x))                                                               \
    X(detach, x)                                                                           \
    X(maximum, (x != x) | (x > y) ? x : y)                                                 \
    X(minimum, (x != x) | (x < y) ? x : y)                                                 \
    X(clamp_min, (x != x) | (x > y) ? x : y)                                               \
    X(clamp_max, (x != x) | (x < y) ? x : y)                                               \
    X(lt, x < y)                                                                           \
    X(le, x <= y)                                                                          \
    X(gt, x > y)                                                                           \
    X(ge, x >= y)                                                                          \
    X(eq, x == y)                                                                          \
    X(ne, x != y)                                                                          \
    X(logical_and, (x != 0) & (y != 0))                                                    \
    X(logical_or, (x != 0) | (y != 0))                                                     \
    X(logical_not, x == 0)                                                                 \
    X(isnan, x != x)                                                                       \
    X(isfinite, MATH(fabs)(x) < INFINITY)                                                  \
    X(where, x != 0 ? y : z)

/* On tiles, these go to the vector functions that torch has from SLEEF, where it has them. */
#define BORROWED(X) \
    X(exp, MATH(exp)(x)) \
    X(log, MATH(log)(x)) \
    X(log1p, MATH(log1p)(x)) \
    X(expm1, MATH(expm1)(x)) \
    X(log2, MATH(log2)(x)) \
    X(cos, MATH(cos)(x)) \
    X(tanh, MATH(tanh)(x)) \
    X(atan2, MATH(atan2)(x, y))

/* A remainder has the sign of the divisor, as in torch. */
#define WITH_THE_SIGN_OF(divisor, rest) ((rest) != 0 && ((rest) < 0) != ((divisor) < 0) ? (rest) + (divisor) : (rest))

#endif
