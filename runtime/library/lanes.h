// Vectors of 16 bytes, which GCC and Clang map to NEON or SSE. Left to themselves, they keep these loops scalar.
#pragma once

#include <cstdint>
#include <cstring>

namespace halfbyte {

using Floats = float __attribute__((vector_size(16)));
using Ints = int32_t __attribute__((vector_size(16)));
using Codes = uint16_t __attribute__((vector_size(16)));

template <typename Lanes>
Lanes load(const void* from) {
  Lanes lanes;
  memcpy(&lanes, from, sizeof(lanes));
  return lanes;
}

template <typename Lanes>
Lanes greater_of(Lanes a, Lanes b) {
  return a > b ? a : b;
}

}  // namespace halfbyte
