// The arithmetic around the sums of a product or a convolution: a codec turns an operand's elements into
// factors, and a finish turns sums into results. registry/product_arithmetic.py fills these structs.
#pragma once
#include "views.cuh"

// An optional tensor, broadcast over a batch of matrices.
template <class T, int MaxRank>
struct Term {
  Size is_given;
  View<T, MaxRank> matrices;  // the first element of each
  Size row_stride, column_stride;

  template <class Index>
  DEVICE const T* at(Index matrix, i64 row, i64 column) const {
    if (!is_given()) return nullptr;
    return matrices.data() + matrices.layout.template locate<i64>(matrix) + row * row_stride() + column * column_stride();
  }
};

template <class T>
struct PlainCodec {
  using Stored = T;
  using Sum = Wrapping<T>;

  template <class Index> DEVICE T zero(Index, i64) const { return convert<T>(0); }
  DEVICE Sum decode(T x, T) const { return convert<Sum>(x); }
};

// Bytes less the zero point of their line. Flipping the sign bits of two signed bytes keeps their difference,
// so one instance serves either signedness.
template <int MaxRank>
struct QuantisedCodec {
  using Stored = u8;
  using Sum = u32;

  Term<u8, MaxRank> zero_points;
  Size sign_bit;

  template <class Index>
  DEVICE u8 zero(Index matrix, i64 line) const {
    return zero_points.is_given() ? *zero_points.at(matrix, line, 0) : 0;
  }

  DEVICE u32 decode(u8 x, u8 zero) const { return (x ^ u32(sign_bit())) - (zero ^ u32(sign_bit())); }
};

template <class T>
struct Blend {
  Wrapping<T> alpha, beta;

  DEVICE T operator()(Wrapping<T> sum, T addend) const {
    return convert<T>(alpha * sum + beta * convert<Wrapping<T>>(addend));
  }
};

// A finish's `strip` takes `valid` neighbouring columns, at most four. It gives a function from a row and its
// sums to the results, so that what the rows share is worked out once.

// alpha * sum + beta * addend. The addend's columns are contiguous or broadcast.
template <class T, int MaxRank, class Combine>
struct Affine {
  using Result = T;

  Term<T, MaxRank> addend;
  Combine combine;

  template <class Index>
  DEVICE auto strip(Index matrix, i64 column, int valid) const {
    const T* top = addend.at(matrix, 0, column);
    return [=](i64 row, const Vector<Wrapping<T>, 4>& sums) {
      Vector<T, 4> results = splat<4>(convert<T>(0));
      if (addend.is_given()) {
        const T* first = top + row * addend.row_stride();
        results = addend.column_stride() ? load_some<4>(first, valid, convert<T>(0)) : splat<4>(*first);
      }
#pragma unroll
      for (int j = 0; j < 4; ++j) results.at[j] = combine(sums.at[j], results.at[j]);
      return results;
    };
  }
};

// round((sum + bias) * (row scale * column scale / output scale)) + zero point, saturated to a byte.
template <int MaxRank>
struct Requantise {
  using Result = u8;

  Term<i32, MaxRank> row_bias;
  Term<float, MaxRank> row_scales, column_scales;
  Pointer<const float> output_scale;
  Pointer<const u8> output_zero;
  Size sign_bit;

  template <class Index>
  DEVICE auto strip(Index matrix, i64 column, int valid) const {
    const i32* bias = row_bias.at(matrix, 0, 0);
    const float *of_rows = row_scales.at(matrix, 0, 0), *first = column_scales.at(matrix, 0, column);
    Vector<float, 4> of_columns;
#pragma unroll
    for (int j = 0; j < 4; ++j) of_columns.at[j] = first[min(j, valid - 1) * column_scales.column_stride()];
    const float divisor = *output_scale();
    const int zero = *output_zero() ^ int(sign_bit());
    return [=](i64 row, const Vector<u32, 4>& sums) {
      const u32 addend = row_bias.is_given() ? bias[row * row_bias.row_stride()] : 0;
      const float of_row = of_rows[row * row_scales.row_stride()];
      Vector<u8, 4> results;
#pragma unroll
      for (int j = 0; j < 4; ++j) {
        // A float would drop the low bits of a sum, which decide ties.
        const double scaled = i32(sums.at[j] + addend) * double(of_row * of_columns.at[j] / divisor);
        results.at[j] = (min(max(__double2int_rn(scaled), -zero), 255 - zero) + zero) ^ int(sign_bit());
      }
      return results;
    };
  }
};

enum Arithmetic { PLAIN, QUANTISED, REQUANTISED };

// T is the type of the results.
template <Arithmetic KIND, class T, int MaxRank>
using CodecOf = Choose<KIND == PLAIN, PlainCodec<T>, QuantisedCodec<MaxRank>>;

template <Arithmetic KIND, class T, int MaxRank>
using FinishOf = Choose<KIND == REQUANTISED, Requantise<MaxRank>, Affine<T, MaxRank, Blend<T>>>;
