// Functors for the rest of arithmetic, and for the functions of the math library.
#pragma once
#include "elementwise/functors.cuh"

// Op over any number of operands, from the left.
template <class Op>
struct Chain {
  template <class T, class... Rest>
  DEVICE T operator()(T result, Rest... rest) const {
    ((result = Op()(result, rest)), ...);
    return result;
  }
};

struct Average {
  i64 count;  // more than the operands if the first is a partial sum

  template <class T, class... Rest>
  DEVICE T operator()(T first, Rest... rest) const { return Chain<Add>()(first, rest...) / T(count); }
};

struct Clip {
  template <class T> DEVICE T operator()(T x, T low, T high) const { return Min()(Max()(x, low), high); }
};

UNARY_FUNCTOR(Reciprocal, T(1) / x);

// One step of Newton's method makes the hardware's estimate as good as a root and a division.
struct InverseSqrt {
  template <class T>
  DEVICE T operator()(T x) const {
    const T estimate = rsqrt(x), half = T(0.5) * estimate;
    // For 0 and infinity the step gives NaN, which fmax passes over.
    return fmax(fma(fma(-x * estimate, estimate, T(1)), half, estimate), half);
  }
};

// x / sqrt(y), for many x and one y. The inverse of a root can neither overflow nor vanish.
struct OverSqrt {
  template <class T> DEVICE T operator()(T x, T y) const { return Mul()(x, InverseSqrt()(y)); }
};

struct MulAdd {
  template <class T> DEVICE T operator()(T a, T b, T c) const { return fma(a, b, c); }
};

// The remainder with the dividend's sign.
struct TruncatedMod {
  template <class T>
  DEVICE T operator()(T a, T b) const {
    if constexpr (is_float<T>) return fmod(a, b);
    else if constexpr (sizeof(T) < 4) return b == 0 ? 0 : a - short_quotient(a, b) * b;
    else return b == 0 || (is_signed<T> && b == T(-1)) ? 0 : a % b;  // the lowest value overflows otherwise
  }
};

// The remainder with the divisor's sign.
struct FlooredMod {
  template <class T>
  DEVICE T operator()(T a, T b) const {
    T rest = TruncatedMod()(a, b);
    if constexpr (is_signed<T>)
      if (rest != 0 && (rest < 0) != (b < 0)) rest += b;
    if constexpr (is_float<T>) return copysign(rest, b);
    else return rest;
  }
};

UNARY_FUNCTOR(Sign, x != x ? x : x == 0 ? T(0) : x > 0 ? T(1) : T(-1));

// erf in double precision, truncated: it first rounds to 1 at 6.
UNARY_FUNCTOR(IntegerErf, x >= 6 || (is_signed<T> && x <= T(-6)) ? Sign()(x) : T(0));

UNARY_FUNCTOR(Acos, acos(x));
UNARY_FUNCTOR(Acosh, acosh(x));
UNARY_FUNCTOR(Asin, asin(x));
UNARY_FUNCTOR(Asinh, asinh(x));
UNARY_FUNCTOR(Atan, atan(x));
UNARY_FUNCTOR(Atanh, atanh(x));
UNARY_FUNCTOR(Ceil, ceil(x));
UNARY_FUNCTOR(Cos, cos(x));
UNARY_FUNCTOR(Cosh, cosh(x));
UNARY_FUNCTOR(Erf, erf(x));
UNARY_FUNCTOR(Exp, exp(x));
UNARY_FUNCTOR(Expm1, expm1(x));
UNARY_FUNCTOR(Floor, floor(x));
UNARY_FUNCTOR(Log, log(x));
UNARY_FUNCTOR(Log1p, log1p(x));
UNARY_FUNCTOR(Round, rint(x));
UNARY_FUNCTOR(Sin, sin(x));
UNARY_FUNCTOR(Sinh, sinh(x));
UNARY_FUNCTOR(Sqrt, sqrt(x));
UNARY_FUNCTOR(Tan, tan(x));
UNARY_FUNCTOR(Tanh, tanh(x));
