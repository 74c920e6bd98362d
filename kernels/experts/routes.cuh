// Which routes a block multiplies with which expert. A route is one choice of one token: number token * k + choice.
// registry/experts/routing.py fills the structs.
#pragma once
#include "base/views.cuh"

constexpr i32 NONE = -1;

// Routes that grouped.cu has sorted by group into tiles. Only the tiles and the slots in use are written.
struct SortedRoutes {
  Pointer<i32> first_tiles;
  Pointer<u64> totals;
  Pointer<i64> tile_groups;
  Pointer<i64> slots;  // the route of each row of each tile
  Size groups;

  struct Tile {
    i32 expert, rows;
    const i64* routes;

    DEVICE i32 route(int row) const { return row < rows ? i32(routes[row]) : NONE; }
  };

  // The grid covers the most tiles that any routing can have. The others have NONE for an expert.
  template <int ROWS>
  DEVICE Tile tile(i32 number) const {
    if (number >= first_tiles()[groups()]) return {NONE};
    const i64 group = tile_groups()[number];
    const i32 rows = min(i64(totals()[group]) - i64(number - first_tiles()[group]) * ROWS, i64(ROWS));
    return {i32(group), rows, slots() + i64(number) * ROWS};
  }
};

// No more tokens than a tile has rows, as in decoding, need no sorting. There is a tile for each route, and its rows are
// the tokens. The first route to an expert does the work of all, so that its weights are read once.
struct FewRoutes {
  Pointer<i32> choices;
  Size tokens, k;

  struct Tile {
    i32 expert;
    const i32* routes;

    DEVICE i32 route(int row) const { return routes[row]; }
  };

  template <int ROWS>
  DEVICE Tile tile(i32 number) const {
    __shared__ i32 routes[ROWS];
    const i32 expert = choices()[number], first = threadIdx.x * i32(k());
    i32 found = NONE;
    if (threadIdx.x < tokens())
#pragma unroll 4
      for (i32 route = first; route < first + i32(k()); ++route) found = choices()[route] == expert ? route : found;
    if (threadIdx.x < ROWS) routes[threadIdx.x] = found;
    return {__syncthreads_or(found != NONE && found < number) ? NONE : expert, routes};
  }
};
