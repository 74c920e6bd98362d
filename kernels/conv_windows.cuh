// A dense [image, channel, ...] tensor as the operand of an implicit matrix product: a matrix for each group,
// with a line for each window of each image, and the window's channels and taps along the depth.
// Nothing is copied. registry/conv_windows.py fills the struct.
#pragma once
#include "product_tiles.cuh"

// How a thread loads its four elements of a slab.
enum Run {
  SCALARS,       // one at a time
  ALONG_TAPS,    // neighbours in one window, all inside the image or all outside
  ALONG_PIXELS,  // neighbouring windows of a single tap
};

template <class Codec, int RANK, class Index>
struct Windows : Codec {
  using T = typename Codec::Stored;
  // Coordinates in the padding wrap round, so one comparison finds them.
  using Unsigned = Choose<sizeof(Index) == 4, u32, u64>;

  Pointer<const T> data;
  Size lines, channels;  // of a group
  Size groups;
  Size run;
  // Tap t of the window at position p reads origin + p * stride + t * dilation.
  struct {
    Divisor positions, taps;
    Size size, origin, stride, dilation;
  } axes[RANK];  // innermost first

  // A window's first tap. `plane` counts the channels of all images.
  struct Corner {
    Unsigned plane, at[RANK];
  };

  DEVICE Corner corner(Index group, Index line) const {
    Corner found;
#pragma unroll
    for (int axis = 0; axis < RANK; ++axis)
      found.at[axis] = Unsigned(axes[axis].origin()) + axes[axis].positions.split(line) * Unsigned(axes[axis].stride());
    found.plane = (line * Index(groups()) + group) * Index(channels());
    return found;
  }

  // Whether the element at `depth` of a window lies inside the image, and if so, where.
  DEVICE bool locate(const Corner& corner, Index depth, Unsigned& offset) const {
    Unsigned at[RANK];
#pragma unroll
    for (int axis = 0; axis < RANK; ++axis)
      at[axis] = corner.at[axis] + axes[axis].taps.split(depth) * Unsigned(axes[axis].dilation());
    bool is_inside = true;
    offset = corner.plane + depth;
#pragma unroll
    for (int axis = RANK - 1; axis >= 0; --axis) {
      is_inside &= at[axis] < Unsigned(axes[axis].size());
      offset = offset * Unsigned(axes[axis].size()) + at[axis];
    }
    return is_inside;
  }

  // visit(offset, depth) for each channel, and each tap inside the image along all but the SKIPPED innermost axes.
  // Both numbers count in units of what those axes span.
  template <int SKIPPED, int AXIS = RANK, class Visit>
  DEVICE void walk(const Corner& corner, Visit visit, Unsigned offset = 0, Unsigned depth = 0) const {
    if constexpr (AXIS < SKIPPED) {
      visit(offset, depth);
    } else if constexpr (AXIS == RANK) {
#pragma unroll 1
      for (Unsigned channel = 0; channel < Unsigned(channels()); ++channel)
        walk<SKIPPED, AXIS - 1>(corner, visit, corner.plane + channel, channel);
    } else {
      const Unsigned size = axes[AXIS].size(), taps = axes[AXIS].taps.size();
#pragma unroll 1
      for (Unsigned tap = 0, at = corner.at[AXIS]; tap < taps; ++tap, at += Unsigned(axes[AXIS].dilation()))
        if (at < size) walk<SKIPPED, AXIS - 1>(corner, visit, offset * size + at, depth * taps + tap);
    }
  }

  template <int TILE>
  struct Fetcher {
    using Share = SlabShare<typename Codec::Sum, TILE>;

    const Windows& windows;
    const Share share;
    Corner corner;
    Index depth;
    Vector<T, 4> zeros, fetched;

    DEVICE Fetcher(const Windows& windows, i32 group, i64 first_line, i64 first_depth)
        : windows(windows),
          share(windows.run() == SCALARS ? Share::of_scalars() : Share::of_vectors(windows.run() == ALONG_TAPS)) {
      // Threads past the last window read the first, for results that nobody stores.
      const Index line = first_line + share.line;
      corner = windows.corner(group, line < Index(windows.lines()) ? line : 0);
      depth = first_depth + share.depth;
      zeros = splat<4>(windows.zero(0, 0));
    }

    // The padding, and what lies beyond the depth, count as zero.
    DEVICE void fetch(Index depth_left) {
      const int deep = share.deep(depth_left);
      Unsigned offset;
      if (windows.run() == SCALARS) {
#pragma unroll
        for (int j = 0; j < 4; ++j)
          fetched.at[j] = windows.locate(corner, depth + j, offset) & (j < deep) ? windows.data()[offset] : zeros.at[j];
      } else {
        const bool is_inside = windows.locate(corner, depth, offset) & (deep > 0);
        fetched = load_or(windows.data() + offset, is_inside ? 4 : 0, zeros);
      }
      depth += Share::SLAB;
    }

    DEVICE void deposit(typename Share::Slab& slab) const { share.deposit(slab, windows, fetched, zeros); }
  };
};

// Stores results at `offsets`, except those that are not `wanted`.
template <class T, class Index>
DEVICE void scatter(T* base, const Vector<Index, 4>& offsets, const Vector<bool, 4>& wanted, const Vector<T, 4>& results) {
  bool is_run = is_aligned<4>(base + offsets.at[0]);
#pragma unroll
  for (int j = 0; j < 4; ++j) is_run &= wanted.at[j] & (offsets.at[j] == offsets.at[0] + j);
  if (is_run) return store_aligned(base + offsets.at[0], results);
#pragma unroll
  for (int j = 0; j < 4; ++j)
    if (wanted.at[j]) base[offsets.at[j]] = results.at[j];
}

// For too few filters in a group to fill a tile. A thread takes one window and up to four filters, and a warp
// neighbouring windows. store(group, window, first filter, valid filters, sums) delivers them.
template <class Weights, class Codec, int RANK, class Index, class Store>
DEVICE void convolve_directly(const Weights& weights, const Windows<Codec, RANK, Index>& windows, const Divisor& lines,
                              const Divisor& filter_vectors, Index threads, Store store) {
  Index group = Index(blockIdx.x) * 256 + threadIdx.x;
  if (group >= threads) return;
  const Index line = lines.split(group), filter = filter_vectors.split(group) * 4;
  const int valid = min(Index(weights.lines()) - filter, Index(4));
  const auto corner = windows.corner(group, line);
  const auto* first = weights.at(group, filter, 0);
  const auto zeros = weights.zeros(group, filter, 1);
  const auto zero = windows.zero(0, 0);
  Vector<typename Codec::Sum, 4> sums = {};
  windows.template walk<0>(corner, [&](Index offset, Index depth) {
    const auto x = windows.decode(windows.data()[offset], zero);
#pragma unroll
    for (int j = 0; j < 4; ++j)
      if (j < valid)
        sums.at[j] += x * weights.decode(first[j * Index(weights.line_stride()) + depth * Index(weights.depth_stride())], zeros.at[j]);
  });
  store(group, line, filter, valid, sums);
}
