// Convolution over RANK axes. For each group it is a product with the filters as rows and the windows as columns.
#include "conv_windows.cuh"
#include "product_arithmetic.cuh"

// The dense [image, group, filter, pixel] results. A finish varies only with the filter.
template <class Finish, class Index>
struct FeatureMaps {
  Pointer<typename Finish::Result> data;
  Divisor pixels;
  Size filters, image_pitch;
  Finish finish;

  // Of the group's first filter.
  DEVICE Index offset(Index group, Index window) const {
    const Index pixel = pixels.split(window);
    return window * Index(image_pitch()) + group * Index(filters()) * Index(pixels.size()) + pixel;
  }

  DEVICE auto strip(Index group, Index column, int valid) const {
    const auto results = finish.strip(group, 0, 1);
    Vector<Index, 4> offsets;
    Vector<bool, 4> wanted;
#pragma unroll
    for (int j = 0; j < 4; ++j) offsets.at[j] = offset(group, column + min(j, valid - 1)), wanted.at[j] = j < valid;
    return [=](Index filter, const auto& sums) {
      scatter(data() + filter * Index(pixels.size()), offsets, wanted, results(filter, sums));
    };
  }
};

template <Arithmetic KIND, class T> using Weights = Matrices<CodecOf<KIND, T, 1>, 1>;
template <Arithmetic KIND, class T, int RANK, class Index> using Input = Windows<CodecOf<KIND, T, 1>, RANK, Index>;
template <Arithmetic KIND, class T, class Index> using Output = FeatureMaps<FinishOf<KIND, T, 1>, Index>;

template <Arithmetic KIND, class T, int RANK, class Index, int TILE, int PATCH>
__global__ void __launch_bounds__(256, resident_blocks<T, Index>)
    conv(const __grid_constant__ Tiling<Wrapping<T>> tiling, const __grid_constant__ Weights<KIND, T> weights,
         const __grid_constant__ Input<KIND, T, RANK, Index> input, const __grid_constant__ Output<KIND, T, Index> output) {
  multiply_tile<TILE, PATCH, Index>(tiling, weights, input, output);
}

template <Arithmetic KIND, class T, int RANK, class Index>
__global__ void __launch_bounds__(256, 2)
    conv_direct(Divisor lines, Divisor filter_vectors, Size threads, const __grid_constant__ Weights<KIND, T> weights,
                const __grid_constant__ Input<KIND, T, RANK, Index> input, const __grid_constant__ Output<KIND, T, Index> output) {
  convolve_directly(weights, input, lines, filter_vectors, Index(threads()),
                    [&](Index group, Index window, Index filter, int valid, const auto& sums) {
                      const auto results = output.finish.strip(group, 0, 1);
                      T* first = output.data() + output.offset(group, window);
#pragma unroll
                      for (int j = 0; j < 4; ++j)
                        if (j < valid) first[(filter + j) * Index(output.pixels.size())] = results(filter + j, splat<4>(sums.at[j])).at[0];
                    });
}

// One filter for each group, with TAPS adjacent taps along the innermost axis, of which LEAD precede the output.
// A thread makes four neighbouring outputs, whose windows overlap: it loads each row of them once, into registers.
// The windows' innermost positions count such vectors.
template <Arithmetic KIND, class T, int RANK, class Index, int TAPS, int STRIDE, int LEAD>
__global__ void __launch_bounds__(256, 2)
    conv_depthwise(Divisor lines, Divisor groups, Size width, Size threads, const __grid_constant__ Weights<KIND, T> weights,
                   const __grid_constant__ Input<KIND, T, RANK, Index> input, Pointer<T> out,
                   const __grid_constant__ FinishOf<KIND, T, 1> finish) {
  using Stored = typename Weights<KIND, T>::Stored;
  // Relative to the thread's first output, it reads [-LEAD, END), which lies in these vectors of the row.
  constexpr int END = 3 * STRIDE + TAPS - LEAD, BEFORE = (LEAD + 3) / 4, VECTORS = BEFORE + (END + 3) / 4;

  const Index thread = Index(blockIdx.x) * 256 + threadIdx.x;
  if (thread >= threads()) return;
  Index image = thread, row = thread;
  const Index line = lines.split(image), group = groups.split(image), column = input.axes[0].positions.split(row) * 4;
  const auto corner = input.corner(group, image * Index(lines.size()) + line);
  const Stored *filter = weights.at(group, 0, 0), zero = input.zero(0, 0), filter_zero = weights.zero(group, 0);
  const Index size = input.axes[0].size(), start = column * STRIDE;

  Vector<Wrapping<T>, 4> sums = {};
  input.template walk<1>(corner, [&](Index input_row, Index filter_row) {
    const Stored* source = input.data() + input_row * size + start;
    Vector<Stored, 4> fetched[VECTORS];
#pragma unroll
    for (int v = 0; v < VECTORS; ++v) {
      const int first = (v - BEFORE) * 4, from = max(first, -LEAD), to = min(first + 4, END);
      const int valid = start + first < 0 ? 0 : min(size - start - first, Index(4));
      if (to - from > 1) {
        fetched[v] = load_some<4>(source + first, valid, zero);
      } else {
        fetched[v] = splat<4>(from - first < valid ? source[from] : zero);
      }
    }
#pragma unroll
    for (int tap = 0; tap < TAPS; ++tap) {
      const auto weight = weights.decode(filter[filter_row * TAPS + tap], filter_zero);
#pragma unroll
      for (int j = 0; j < 4; ++j) {
        const int at = BEFORE * 4 + j * STRIDE + tap - LEAD;
        sums.at[j] += weight * input.decode(fetched[at / 4].at[at % 4], zero);
      }
    }
  });
  store_some(out() + row * Index(width()) + column, Index(width()) - column, finish.strip(group, 0, 1)(0, sums));
}
