// Expands a tensor in one of GGUF's block formats. A thread decodes whole vectors of the output, through the L1 cache.
#include "quantization/gguf_formats.cuh"

template <class Format, int ELEMENTS, int BYTES, class Out, int THREADS, int VECTORS>
__global__ void __launch_bounds__(THREADS) unpack(Pointer<Out> out, Pointer<u8> in, Pointer<i8> codebook, Size count) {
  constexpr int N = vector_length<Out>;
  const u64 first = (u64(blockIdx.x) * THREADS * VECTORS + threadIdx.x) * N;
  wait_for_predecessors();
  Vector<Out, N> values[VECTORS];
#pragma unroll
  for (int v = 0; v < VECTORS; ++v) {
    const u64 position = min(first + v * THREADS * N, u64(count() - N));
    const Block block{in() + position / ELEMENTS * BYTES, codebook()};
#pragma unroll
    for (int j = 0; j < N; ++j) values[v].at[j] = convert<Out>(Format::value(block, Element(position % ELEMENTS, j)));
  }
#pragma unroll
  for (int v = 0; v < VECTORS; ++v)
    if (first + v * THREADS * N < count()) store_aligned(out() + first + v * THREADS * N, values[v]);
}
