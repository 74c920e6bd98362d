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

struct PRelu {
  template <class T> DEVICE T operator()(T x, T slope) const { return x >= T(0) ? x : Mul()(x, slope); }
};

struct LeakyRelu {
  float alpha;

  template <class T> DEVICE T operator()(T x) const { return PRelu()(x, T(alpha)); }
};

struct Elu {
  float alpha;

  template <class T> DEVICE T operator()(T x) const { return x < 0 ? alpha * expm1(x) : x; }
};

struct Selu {
  Elu elu;
  float gamma;

  template <class T> DEVICE T operator()(T x) const { return gamma * elu(x); }
};

struct Celu {
  float alpha;

  template <class T> DEVICE T operator()(T x) const { return x < 0 ? alpha * expm1(x / alpha) : x; }
};

struct HardSigmoid {
  float alpha, beta;

  template <class T> DEVICE T operator()(T x) const { return Clip()(alpha * x + beta, T(0), T(1)); }
};

struct HardSwish {
  template <class T> DEVICE T operator()(T x) const { return x * Clip()((x + 3) * T(1.0 / 6), T(0), T(1)); }
};

struct Softplus {
  template <class T> DEVICE T operator()(T x) const { return Relu()(x) + log1p(exp(-fabs(x))); }
};

struct Softsign {
  template <class T> DEVICE T operator()(T x) const { return isinf(x) ? Sign()(x) : x / (1 + fabs(x)); }
};

// tanh(log(1 + e)) is n / (n + 2) with n = e (e + 2). From x = 20 on it is 1, even in double.
struct Mish {
  template <class T>
  DEVICE T operator()(T x) const {
    const T e = exp(fmin(x, T(20))), n = e * (e + 2);
    return x * (n / (n + 2));
  }
};

struct Swish {
  float alpha;

  template <class T> DEVICE T operator()(T x) const { return x * Sigmoid()(alpha * x); }
};

struct Gelu {
  template <class T> DEVICE T operator()(T x) const { return T(0.5) * x * (1 + erf(x * T(0.70710678118654752))); }
};

// (1 + tanh(u)) / 2 is the sigmoid of 2u, which does not cancel for negative u.
struct TanhGelu {
  template <class T>
  DEVICE T operator()(T x) const {
    return x * Sigmoid()(T(2 * 0.79788456080286536) * x * (1 + T(0.044715) * x * x));
  }
};

template <class Activation>
struct Gated {
  Activation activation;

  template <class T> DEVICE T operator()(T gate, T value) const { return activation(gate) * value; }
};
