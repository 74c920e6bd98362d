// What flash decoding does to a new token before it attends: RMSNorm and RoPE of each head of Q and K, and the append
// of K and V to the KV cache. registry/attention/new_token.py fills these structs.
#pragma once
#include "base/pinned.cuh"
#include "base/strided_rows.cuh"
#include "elementwise/functors.cuh"
#include "reduction/block_reduce.cuh"

// Elements of a row, or zeros. They stay packed, since unpacking would wait for the load.
template <class T, int N = vector_length<T>>
struct Packed {
  static constexpr int WORDS = N * sizeof(T) / 4;

  Vector<u32, WORDS> words = {};

  template <Space SPACE = GLOBAL>
  DEVICE void load(const T* p) { words = load_aligned<WORDS, SPACE>(reinterpret_cast<const u32*>(p)); }

  template <Space SPACE = GLOBAL>
  DEVICE void store(T* p) const { store_aligned<SPACE>(reinterpret_cast<u32*>(p), words); }

  DEVICE float at(int n) const {
    Vector<T, N> elements;
    memcpy(&elements, &words, sizeof(elements));
    return widen(elements.at[n]);
  }

  template <class Compute>
  static DEVICE Packed of(Compute element) {
    Vector<T, N> elements;
#pragma unroll
    for (int n = 0; n < N; ++n) elements.at[n] = convert<T>(element(n));
    Packed packed;
    memcpy(&packed.words, &elements, sizeof(elements));
    return packed;
  }
};

// Each transform has a `Lane`: one thread's share, for the 16 bytes of a head from `column` on. That is made before the
// wait, then `load`ed, and then applied by all threads of a warp, in which LANES hold a head.
struct NoTransform {
  template <class T, int LANES>
  struct Lane {
    template <class... Any> DEVICE Lane(const Any&...) {}
    template <class... Any> DEVICE void load(Any...) {}
    DEVICE Packed<T> operator()(Packed<T> x) const { return x; }
  };
};

template <class Weight>
struct HeadNorm {
  Pointer<const Weight> weights[2];  // of Q and K
  float epsilons[2];

  template <class T, int LANES>
  struct Lane {
    static constexpr int N = vector_length<T>;

    const Weight* source;
    float epsilon, size;
    bool exists;
    Packed<Weight, N> weights;

    DEVICE Lane(const HeadNorm& norm, bool is_key, int column, int size, bool applies)
        : source(pinned<GLOBAL>(norm.weights[is_key]() + column)), epsilon(norm.epsilons[is_key]), size(size), exists(applies && column < size) {
      if (exists) prefetch_to_l2(source);
    }

    DEVICE void load() {
      if (exists) weights.load(source);
    }

    DEVICE Packed<T> operator()(Packed<T> x) const {
      float squares = 0;
#pragma unroll
      for (int n = 0; n < N; ++n) squares += x.at(n) * x.at(n);
      const float scale = rsqrtf(warp_reduce(squares, LANES, Add()) / size + epsilon);
      return exists ? Packed<T>::of([&](int n) { return x.at(n) * scale * weights.at(n); }) : x;
    }
  };
};

// A pair is two neighbours if INTERLEAVED, or else an element from each half. The rows of cosines and sines have one for
// each pair, or else for each element.
template <class Angle, bool INTERLEAVED, bool PER_PAIR>
struct Rope {
  StridedRows<Angle, 2> cosines, sines;  // [batch, position]
  StridedRows<i64, 1> positions;         // optional; by default that of the token in the cache
  Size rows, rotated;
  ErrorWord bad_position;

  template <class T, int LANES>
  struct Lane {
    static constexpr int N = vector_length<T>, SHARING = INTERLEAVED && PER_PAIR ? 2 : 1;

    const Rope& rope;
    const Angle *cosine_source, *sine_source;
    const i64* position_source;
    int partner;
    bool exists, is_second_half;
    Packed<Angle, N / SHARING> cosines, sines;

    DEVICE Lane(const Rope& rope, int batch, int column, bool applies) : rope(rope) {
      const int rotated = rope.rotated(), half = rotated / 2;
      exists = applies && column < rotated, is_second_half = column >= half;
      partner = (is_second_half ? column - half : column + half) / N;
      const int first = PER_PAIR && !INTERLEAVED && is_second_half ? column - half : column / SHARING;
      cosine_source = pinned<GLOBAL>(rope.cosines(batch, 0) + first), sine_source = pinned<GLOBAL>(rope.sines(batch, 0) + first);
      position_source = PER_PAIR && rope.positions ? rope.positions(batch) : nullptr;
    }

    // A bad sequence has no `place`, which has been reported.
    DEVICE void load(int place) {
      if (!exists) return;
      i64 position = 0;
      if constexpr (PER_PAIR) {
        position = position_source ? *position_source : place;
        if (u64(position) >= u64(rope.rows())) return place < 0 ? void() : rope.bad_position.raise();
      }
      cosines.load(cosine_source + position * rope.cosines.strides[1]());
      sines.load(sine_source + position * rope.sines.strides[1]());
    }

    DEVICE Packed<T> operator()(Packed<T> x) const {
      Packed<T> other = x;
      if constexpr (!INTERLEAVED)
#pragma unroll
        for (u32& word : other.words.at) word = __shfl_sync(~0u, word, partner, LANES);
      const auto rotated = [&](int n) {
        const float turned = other.at(n ^ INTERLEAVED) * sines.at(n / SHARING);
        return fmaf(x.at(n), cosines.at(n / SHARING), (INTERLEAVED ? n % 2 : is_second_half) ? turned : -turned);
      };
      return exists ? Packed<T>::of(rotated) : x;
    }
  };
};

// A query, and a KV cache that holds all its keys.
template <class T>
struct ReadyToken {
  static constexpr bool APPENDS = false, HAS_LENGTHS = false;

  StridedRows<T, 3> k, v;
  StridedRows<T, 2> q;
};

// The token comes last among the keys. With HAS_LENGTHS each sequence has its own number of them, as in
// GroupQueryAttention, and the rows after both those and the `kept_rows` become zeros.
// It may come in a narrower type than the KV cache's.
template <class T, class Source_, bool HAS_LENGTHS_, class Norm, class Rotation>
struct NewToken {
  using Source = Source_;
  static constexpr bool APPENDS = true, HAS_LENGTHS = HAS_LENGTHS_;

  StridedRows<T, 3> k, v;
  StridedRows<Source, 2> sources[3];  // of Q, K and V
  StridedRows<i32, 1> last_positions;
  Size past_rows, kept_rows;
  ErrorWord bad_length;
  Norm norm;
  Rotation rope;
};

// A block's ROWS heads of Q, and then its K and its V, each in the hands of a subwarp of LANES threads.
// Every block computes them, so that none waits for another, and one of those that share a head `appends`.
template <class T, class Token, int ROWS, int LANES>
struct NewRows {
  using Source = typename Token::Source;
  static constexpr int N = vector_length<T>, COLUMNS = LANES * N, KEY = ROWS, VALUE = ROWS + 1;

  const Token& token;
  const int row = threadIdx.x / LANES, column = threadIdx.x % LANES * N;
  const bool exists, appends;
  T* const staged;  // this lane's column of the first row
  const Source* source;
  T* cache;
  i64 pitch;
  const i32* last_position;
  int place, past_rows, kept_rows, present_rows;  // `place` is the new token's row, or -1
  typename decltype(Token::norm)::template Lane<T, LANES> norm;
  typename decltype(Token::rope)::template Lane<T, LANES> rope;
  Packed<Source, N> given;

  DEVICE NewRows(const Token& token, int batch, int head, int key_head, int key_size, int value_size, int keys, int longest, bool appends)
      : token(token),
        exists(row <= VALUE && column < (row == VALUE ? value_size : key_size)),
        appends(appends && exists && row >= KEY),
        staged(pinned<SHARED>(memory() + column)),
        place(Token::HAS_LENGTHS ? longest - 1 : keys - 1),
        past_rows(token.past_rows()),
        kept_rows(token.kept_rows()),
        present_rows(keys),
        norm(token.norm, row == KEY, column, key_size, row <= KEY),
        rope(token.rope, batch, column, row <= KEY) {
    source = pinned<GLOBAL>(token.sources[min(max(row - KEY + 1, 0), 2)](batch, row < KEY ? head + row : key_head) + column);
    const StridedRows<T, 3>& target = row == KEY ? token.k : token.v;
    cache = pinned<GLOBAL>(target(batch, key_head, 0) + column), pitch = target.strides[2]();
    if constexpr (Token::HAS_LENGTHS) last_position = pinned<GLOBAL>(token.last_positions(batch));
  }

  DEVICE void load() {
    int last = place;
    if constexpr (Token::HAS_LENGTHS) last = *last_position;
    if (exists) given.load(source);
    norm.load();
    if constexpr (Token::HAS_LENGTHS) {
      place = u32(last) < u32(min(place, past_rows) + 1) ? last : -1;
      if (place < 0) token.bad_length.raise();
    }
    rope.load(place);
  }

  // Afterwards any thread may `read` them.
  DEVICE void finish(int warp) {
    if (warp * (32 / LANES) <= VALUE) {
      Packed<T> x;
      if constexpr (is_same<Source, T>) x = given;
      else x = Packed<T>::of([&](int n) { return given.at(n); });
      x = rope(norm(x));
      if (row <= VALUE) x.template store<SHARED>(staged + row * COLUMNS);
      if (appends && place >= 0) x.store(cache + place * pitch);
      if (Token::HAS_LENGTHS && appends)
#pragma unroll 1
        for (int unused = max(place + 1, kept_rows); unused < present_rows; ++unused) Packed<T>().store(cache + unused * pitch);
    }
    __syncthreads();
  }

  DEVICE void read(Packed<T>& target, int from) const { target.template load<SHARED>(staged + from * COLUMNS); }

  static DEVICE T* memory() {
    __shared__ uint4 rows[(VALUE + 1) * LANES];
    return reinterpret_cast<T*>(rows);
  }
};

template <class T, int ROWS, int LANES>
struct NewRows<T, ReadyToken<T>, ROWS, LANES> {
  static constexpr int place = -1;

  const T* source;
  i64 pitch;
  bool exists;

  template <class... Unused>
  DEVICE NewRows(const ReadyToken<T>& token, int batch, int head, int, int key_size, Unused...) {
    const int column = threadIdx.x % LANES * vector_length<T>;
    source = pinned<GLOBAL>(token.q(batch, head) + column), pitch = token.q.strides[1](), exists = column < key_size;
  }

  DEVICE void load() {}
  DEVICE void finish(int) {}

  DEVICE void read(Packed<T>& target, int from) const {
    if (exists) target.load(source + from * pitch);
  }
};
