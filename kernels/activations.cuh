// Functors for the activations of neural networks.
#pragma once
#include "arithmetic.cuh"

// The exponential is of a negative number, so it cannot overflow.
struct Sigmoid {
  template <class T>
  DEVICE T operator()(T x) const {
    const T small = exp(-fabs(x));
    return (x >= 0 ? T(1) : small) / (1 + small);
  }
};
