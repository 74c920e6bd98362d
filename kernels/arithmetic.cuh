// Functors for the rest of arithmetic, and for the functions of the math library.
#pragma once
#include "functors.cuh"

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

struct Reciprocal {
  template <class T> DEVICE T operator()(T x) const { return T(1) / x; }
};

#define LIBRARY_FUNCTOR(Name, function)                                         \
  struct Name {                                                                 \
    template <class T> DEVICE T operator()(T x) const { return function(x); }   \
  }

LIBRARY_FUNCTOR(Ceil, ceil);
LIBRARY_FUNCTOR(Exp, exp);
LIBRARY_FUNCTOR(Floor, floor);
LIBRARY_FUNCTOR(Log, log);
LIBRARY_FUNCTOR(Tanh, tanh);

#undef LIBRARY_FUNCTOR
