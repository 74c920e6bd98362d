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
using i128 = __int128;

#define DEVICE __device__ __forceinline__

// Lets the next launches start.
DEVICE void admit_successors() {
#if __CUDA_ARCH__ >= 900
  asm volatile("griddepcontrol.launch_dependents;" ::: "memory");
#endif
}

// Programmatic dependent launch: a kernel that calls this may start while the launches before it still run. Until a
// thread has called it, it may read only constants and the parameter block, and write no global memory.
// The next launches are let in afterwards, so that only one generation of them waits on the multiprocessors. A kernel
// that defines EP_ADMITS_SUCCESSORS lets them in itself, later.
DEVICE void wait_for_predecessors() {
#if __CUDA_ARCH__ >= 900
  asm volatile("griddepcontrol.wait;" ::: "memory");
#endif
#ifndef EP_ADMITS_SUCCESSORS
  admit_successors();
#endif
}

// Tells the compiler that an address is in global memory, which a bare cast would not.
// NVRTC 13.0 loops forever on __cvta_global_to_generic, and breaks on __isGlobal of a pointer to a one-byte struct.
template <class T>
DEVICE T* global_pointer(i64 address) {
  u8* pointer = reinterpret_cast<u8*>(address);
  __builtin_assume(__isGlobal(pointer));
  return reinterpret_cast<T*>(pointer);
}

template <bool MAY_CHANGE>
struct LaunchWord {
  i64 word;

  DEVICE i64 operator()() const {
#ifdef EP_PARAMETER_BLOCK
    if (MAY_CHANGE && (word >> 62) == 1) return *global_pointer<const i64>(word - (1LL << 62));
#endif
    return word;
  }
};

using Address = LaunchWord<true>;
// A source that has no registers to spare may define this. Only its addresses can then change.
#ifdef EP_STEADY_SIZES
using Size = LaunchWord<false>;
#else
using Size = LaunchWord<true>;
#endif

template <class T>
struct Pointer {
  Address address;

  DEVICE T* operator()() const { return global_pointer<T>(address()); }
};

// Lets a kernel report bad data, such as an index out of range, instead of touching other memory.
// The word is this launch's own and lies in the host's memory, so a run neither clears nor fetches it by a copy.
struct ErrorWord {
  Pointer<u32> word;
  i64 code;  // the fault's number, from 1

  DEVICE void raise() const { *static_cast<volatile u32*>(word()) = static_cast<u32>(code); }
};

// What a counter-based generator needs to give fresh numbers on each replay, and the same ones for a seed.
struct RandomStream {
  // Set in `run` where its high half counts too, as in a loop's body, whose iterations 32 bits would not tell apart.
  static constexpr u32 IS_LONG = 1u << 31;
  Pointer<u64> run;  // counts the session's runs of segments that draw numbers
  u64 key;
  u64 draw;  // tells the streams of one segment apart
};
