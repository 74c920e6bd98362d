// How a kernel receives pointers and sizes.
//
// A captured graph bakes its arguments in. Whatever must change between replays is therefore passed as
// the address of a word in the context's parameter block, marked by 01 in the top two bits. Only
// launches that pass such a word are compiled to look for the mark.
#pragma once

using i8 = signed char;
using i16 = short;
using i32 = int;
using i64 = long long;
using u8 = unsigned char;
using u16 = unsigned short;
using u32 = unsigned int;
using u64 = unsigned long long;

#define DEVICE __device__ __forceinline__

struct Size {
  i64 word;

  DEVICE i64 operator()() const {
#ifdef EP_PARAMETER_BLOCK
    if ((word >> 62) == 1) return *static_cast<const i64*>(__cvta_global_to_generic(word - (1LL << 62)));
#endif
    return word;
  }
};

template <class T>
struct Pointer {
  Size address;

  // The conversion tells the compiler that this is global memory, which a bare cast would not.
  DEVICE T* operator()() const { return static_cast<T*>(__cvta_global_to_generic(address())); }
};

// Lets a kernel report bad data, such as an index out of range, instead of touching other memory.
struct ErrorWord {
  Pointer<u32> word;
  i64 code;  // larger for earlier launches, so the first fault of a run is the one reported

  DEVICE void raise() const { atomicMax(word(), static_cast<u32>(code)); }
};
