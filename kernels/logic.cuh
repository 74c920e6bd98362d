// Functors that compare, select and combine bits.
#pragma once
#include "functors.cuh"

struct Equal {
  template <class T> DEVICE bool operator()(T a, T b) const { return a == b; }
};

struct Less {
  template <class T> DEVICE bool operator()(T a, T b) const { return a < b; }
};

struct LessOrEqual {
  template <class T> DEVICE bool operator()(T a, T b) const { return a <= b; }
};

struct Greater {
  template <class T> DEVICE bool operator()(T a, T b) const { return a > b; }
};

struct GreaterOrEqual {
  template <class T> DEVICE bool operator()(T a, T b) const { return a >= b; }
};

struct And {
  template <class T> DEVICE T operator()(T a, T b) const { return a & b; }
};

struct Or {
  template <class T> DEVICE T operator()(T a, T b) const { return a | b; }
};

struct Xor {
  template <class T> DEVICE T operator()(T a, T b) const { return a ^ b; }
};

struct Not {
  DEVICE bool operator()(bool x) const { return !x; }
};

struct Where {
  template <class T> DEVICE T operator()(bool condition, T a, T b) const { return condition ? a : b; }
};
