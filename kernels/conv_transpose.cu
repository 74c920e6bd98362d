// Transposed convolution over RANK axes, without the zeros that upsampling would put between the inputs.
//
// Along an axis, the taps that reach one output lie a fixed period apart. The first of them is the output's phase.
// All phases read the same window of the input, backwards, so a group is a product with the windows as rows and
// each filter's phases as columns. That order puts neighbouring outputs into one thread's vector.
#include "conv_windows.cuh"
#include "product_arithmetic.cuh"

// The dense [image, group, filter, ...] results.
template <class T, int RANK, class Index>
struct InterleavedMaps {
  using Unsigned = Choose<sizeof(Index) == 4, u32, u64>;

  Pointer<T> data;
  Size filters, channels;  // of a group, and of an image
  Term<T, 1> bias;
  // Phase f of the window at position p is the output origin + p * stride + f * dilation, if there is one.
  struct {
    Divisor positions, phases;
    Size size, origin, stride, dilation;
  } axes[RANK];  // innermost first

  DEVICE auto strip(Index group, Index column, int valid) const {
    struct {
      Unsigned channel, at[RANK];
      Compute<T> bias;
    } of_column[4];
#pragma unroll
    for (int j = 0; j < 4; ++j) {
      Index filter = column + min(j, valid - 1);
#pragma unroll
      for (int axis = 0; axis < RANK; ++axis)
        of_column[j].at[axis] = Unsigned(axes[axis].origin()) + axes[axis].phases.split(filter) * Unsigned(axes[axis].dilation());
      of_column[j].channel = group * Index(filters()) + filter;
      of_column[j].bias = bias.is_given() ? widen(*bias.at(group, filter, 0)) : 0;
    }
    return [=](Index window, const Vector<Compute<T>, 4>& sums) {
      Unsigned shift[RANK];
#pragma unroll
      for (int axis = 0; axis < RANK; ++axis) shift[axis] = axes[axis].positions.split(window) * Unsigned(axes[axis].stride());
      Vector<Unsigned, 4> offsets;
      Vector<bool, 4> wanted;
      Vector<T, 4> results;
#pragma unroll
      for (int j = 0; j < 4; ++j) {
        offsets.at[j] = window * Unsigned(channels()) + of_column[j].channel;
        wanted.at[j] = j < valid;
#pragma unroll
        for (int axis = RANK - 1; axis >= 0; --axis) {
          const Unsigned at = of_column[j].at[axis] + shift[axis], size = axes[axis].size();
          wanted.at[j] &= at < size;
          offsets.at[j] = offsets.at[j] * size + at;
        }
        results.at[j] = convert<T>(sums.at[j] + of_column[j].bias);
      }
      scatter(data(), offsets, wanted, results);
    };
  }
};

template <Arithmetic KIND, class T> using Weights = Matrices<CodecOf<KIND, T, 1>, 1>;
template <Arithmetic KIND, class T, int RANK, class Index> using Input = Windows<CodecOf<KIND, T, 1>, RANK, Index>;

template <Arithmetic KIND, class T, int RANK, class Index, int TILE, int PATCH>
__global__ void __launch_bounds__(256, resident_blocks<T, Index>)
    conv_transpose(const __grid_constant__ Tiling<Wrapping<T>> tiling, const __grid_constant__ Input<KIND, T, RANK, Index> input,
                   const __grid_constant__ Weights<KIND, T> weights, const __grid_constant__ InterleavedMaps<T, RANK, Index> output) {
  multiply_tile<TILE, PATCH, Index>(tiling, input, weights, output);
}

template <Arithmetic KIND, class T, int RANK, class Index>
__global__ void __launch_bounds__(256, 2)
    conv_transpose_direct(Divisor lines, Divisor filter_vectors, Size threads, const __grid_constant__ Weights<KIND, T> weights,
                          const __grid_constant__ Input<KIND, T, RANK, Index> input,
                          const __grid_constant__ InterleavedMaps<T, RANK, Index> output) {
  convolve_directly(weights, input, lines, filter_vectors, Index(threads()),
                    [&](Index group, Index window, Index column, int valid, const auto& sums) {
                      output.strip(group, column, valid)(window, sums);
                    });
}
