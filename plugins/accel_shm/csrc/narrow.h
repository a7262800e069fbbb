// The two floats of 16 bits. They round to the nearest, and ties to even, as torch's do.
//
// Every case is computed and one is selected, so that a loop of conversions can be vectorised.

#pragma once

#include <bit>
#include <cstdint>

inline uint32_t bits_of(float value) { return std::bit_cast<uint32_t>(value); }
inline float float_of(uint32_t bits) { return std::bit_cast<float>(bits); }

struct BFloat16 {
  BFloat16() = default;

  BFloat16(float value) {
    uint32_t wide = bits_of(value), rounded = (wide + 0x7fff + (wide >> 16 & 1)) >> 16;
    bits = value != value ? 0x7fc0 : rounded;
  }

  operator float() const { return float_of(uint32_t(bits) << 16); }

  uint16_t bits;
};

struct Half {
  Half() = default;

  Half(float value) {
    int32_t size = bits_of(value) & 0x7fffffff;
    int32_t normal = (size - kRebias + 0xfff + (size >> 13 & 1)) >> 13;
    // The last bit of a float near 0.5 is worth the least subnormal, so the addition does the rounding.
    int32_t subnormal = bits_of(float_of(size) + 0.5f) - bits_of(0.5f);
    int32_t number = size < kLeastNormal ? subnormal : normal < kInfinity ? normal : kInfinity;
    bits = (value != value ? 0x7e00 : number) | (bits_of(value) >> 16 & 0x8000);
  }

  operator float() const {
    int32_t size = bits & 0x7fff, normal = (size << 13) + (size < kInfinity ? kRebias : 2 * kRebias);
    int32_t subnormal = bits_of(size * 0x1p-24f);
    return float_of((size < 0x400 ? subnormal : normal) | uint32_t(bits & 0x8000) << 16);
  }

  // The exponents' biases are 127 and 15.
  static constexpr int32_t kRebias = (127 - 15) << 23, kLeastNormal = kRebias + (1 << 23), kInfinity = 0x7c00;

  uint16_t bits;
};
