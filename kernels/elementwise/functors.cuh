// What each elementwise op does to one element. Half types arrive as float and are rounded once, on store.
#pragma once
#include "base/types.cuh"

// A functor that is one expression and has no members.
#define FUNCTOR(Name, Result, parameters, expression)                                   \
  struct Name {                                                                         \
    template <class T> DEVICE Result operator() parameters const { return expression; } \
  }
#define UNARY_FUNCTOR(Name, expression) FUNCTOR(Name, T, (T x), expression)
#define BINARY_FUNCTOR(Name, expression) FUNCTOR(Name, T, (T a, T b), expression)

UNARY_FUNCTOR(Identity, x);
BINARY_FUNCTOR(Add, T(Wrapping<T>(a) + Wrapping<T>(b)));
BINARY_FUNCTOR(Sub, T(Wrapping<T>(a) - Wrapping<T>(b)));

// A product is rounded before anything is added to it, so that fusing a Mul and an Add changes no bit.
struct Mul {
  template <class T> DEVICE T operator()(T a, T b) const { return T(Wrapping<T>(a) * Wrapping<T>(b)); }
  DEVICE float operator()(float a, float b) const { return __fmul_rn(a, b); }
  DEVICE double operator()(double a, double b) const { return __dmul_rn(a, b); }
};

UNARY_FUNCTOR(Neg, T(-Wrapping<T>(x)));

// a / b for integers of up to 16 bits, in a third of a division's instructions. The product is too large by less than
// 2^-19 of itself, which never reaches the next whole number. It is 0 where b is.
template <class T>
DEVICE i32 short_quotient(T a, T b) {
  float inverse = float(i32(b));
  asm("rcp.approx.ftz.f32 %0, %0;" : "+f"(inverse));
  return b == 0 ? 0 : __float2int_rz(float(i32(a)) * (1 + 0x1p-20f) * inverse);
}

struct Div {
  template <class T>
  DEVICE T operator()(T a, T b) const {
    if constexpr (!is_float<T> && sizeof(T) < 4) {
      return T(short_quotient(a, b));
    } else if constexpr (!is_float<T>) {
      if (b == 0) return 0;
      if (is_signed<T> && b == T(-1)) return Neg()(a);  // the lowest value overflows otherwise
    }
    return a / b;
  }
};

struct Abs {
  template <class T>
  DEVICE T operator()(T x) const {
    if constexpr (is_float<T>) return fabs(x);
    else if constexpr (is_signed<T>) return x < 0 ? Neg()(x) : x;
    else return x;
  }
};

// Unlike fmax and fmin, these keep a NaN.
struct Max {
  template <class T> DEVICE T operator()(T a, T b) const { return a > b || a != a ? a : b; }
#if __CUDA_ARCH__ >= 800
  DEVICE float operator()(float a, float b) const {
    asm("max.NaN.f32 %0, %0, %1;" : "+f"(a) : "f"(b));
    return a;
  }
#endif
};

struct Min {
  template <class T> DEVICE T operator()(T a, T b) const { return a < b || a != a ? a : b; }
#if __CUDA_ARCH__ >= 800
  DEVICE float operator()(float a, float b) const {
    asm("min.NaN.f32 %0, %0, %1;" : "+f"(a) : "f"(b));
    return a;
  }
#endif
};

UNARY_FUNCTOR(Relu, Max()(x, T(0)));
UNARY_FUNCTOR(Square, Mul()(x, x));
UNARY_FUNCTOR(Cube, Mul()(Mul()(x, x), x));

struct Pow {
  template <class T, class E>
  DEVICE T operator()(T base, E exponent) const {
    if constexpr (is_float<T> && is_float<E>) {
      using Wider = decltype(base * exponent);
      return T(pow(Wider(base), Wider(exponent)));
    } else if constexpr (is_float<T>) {
      // A large exponent loses its parity when it becomes a float.
      const T magnitude = pow(fabs(base), T(exponent));
      return exponent & 1 ? copysign(magnitude, base) : magnitude;
    } else if constexpr (is_float<E>) {
      const bool is_whole = exponent == trunc(exponent) && fabs(exponent) < E(1LL << 62);
      return is_whole ? (*this)(base, i64(exponent)) : T(pow(double(base), double(exponent)));
    } else {
      // 1 / base^n truncates to 0, except for bases 1 and -1.
      if constexpr (is_signed<E>)
        if (exponent < 0) return base == 1 || base == -1 ? (exponent & 1 ? base : T(1)) : T(0);
      T result = 1;
      for (; exponent; exponent >>= 1, base = Square()(base))
        if (exponent & 1) result = Mul()(result, base);
      return result;
    }
  }
};

struct ThresholdedRelu {
  float alpha;

  template <class T> DEVICE T operator()(T x) const { return x > T(alpha) ? x : T(0); }
};

struct Shrink {
  float lambd, bias;

  template <class T>
  DEVICE T operator()(T x) const {
    return x < -T(lambd) ? x + T(bias) : x > T(lambd) ? x - T(bias) : T(0);
  }
};

// The host turns lambd and bias into integer ranges and addends, so no element passes through a float.
struct ShrinkInteger {
  struct Range {
    u64 first, last;  // inclusive, in the element type; empty when first > last

    template <class T> DEVICE bool holds(T x) const { return T(first) <= x && x <= T(last); }
  };

  struct Branch {
    Range taken;
    u64 addend;       // the floor of what is added, modulo 2^64
    Range rounds_up;  // where the real sum is negative and not whole, so truncating raises it

    template <class T> DEVICE T shift(T x) const { return T(Wrapping<T>(x) + Wrapping<T>(addend) + rounds_up.holds(x)); }
  };

  Branch below, above;

  template <class T>
  DEVICE T operator()(T x) const {
    return below.taken.holds(x) ? below.shift(x) : above.taken.holds(x) ? above.shift(x) : T(0);
  }
};
