// Vectorised reductions by the rules of `reduce_into`: parts in their order, and a narrow float rounded
// once.

#pragma once

#include <type_traits>

#include "group.h"
#include "narrow.h"

// In the order of `library.py`.
enum Op { kSum, kProduct, kMin, kMax, kAvg, kBand, kBor, kBxor };

using Kernel = void (*)(void* output, void* twin, const void* const* parts, int number, size_t count);

template <Op op, class T>
inline T combine(T one, T other) {
  if constexpr (op == kMin || op == kMax) {
    bool wins = op == kMin ? one < other : one > other;
    return (wins | (one != one)) ? one : other;  // a NaN wins
  } else if constexpr (std::is_integral_v<T>) {
    // Unsigned, so that it wraps round as torch's does.
    std::make_unsigned_t<decltype(one + other)> a = one, b = other;
    return op == kSum ? a + b : op == kProduct ? a * b : op == kBand ? a & b : op == kBor ? a | b : a ^ b;
  } else {
    return op == kProduct ? one * other : one + other;
  }
}

// The output may be one of the parts, and so may its twin, which gets the same values unless it is null. A
// tensor of another's making need not be aligned.
template <Op op, class T>
[[gnu::always_inline]] inline void fold(void* output, void* twin, const void* const* parts, int number,
                                        size_t count) {
  using Wide = std::conditional_t<std::is_arithmetic_v<T>, T, float>;
  auto load = [](const void* part, size_t index) {
    T value;
    std::memcpy(&value, static_cast<const char*>(part) + index * sizeof(T), sizeof(T));
    return Wide(value);
  };
  constexpr size_t kBlock = 4096 / sizeof(Wide);
  Wide totals[kBlock];
  const void* last = parts[number - 1];
  for (size_t start = 0; start < count; start += kBlock) {
    size_t length = std::min(kBlock, count - start);
    auto finish = [&](auto total, auto... targets) __attribute__((always_inline)) {
#pragma omp simd
      for (size_t i = 0; i < length; ++i) {
        Wide result = combine<op>(total(i), load(last, start + i));
        T rounded = op == kAvg ? Wide(result / number) : result;
        (std::memcpy(static_cast<char*>(targets) + (start + i) * sizeof(T), &rounded, sizeof(T)), ...);
      }
    };
    const void* first = parts[0];
    auto of_first = [&](size_t i) { return load(first, start + i); };
    // One pass is a tenth quicker where the twin is in another core's cache. Each lengthens the build.
    if constexpr ((op == kSum || op == kAvg) && !std::is_integral_v<T>) {
      if (number == 2 && twin) {
        finish(of_first, output, twin);
        continue;
      }
    }
    if (number == 2) {
      finish(of_first, output);
    } else {
      for (size_t i = 0; i < length; ++i) totals[i] = of_first(i);
      for (int part = 1; part < number - 1; ++part) {
        const void* next = parts[part];
        for (size_t i = 0; i < length; ++i) totals[i] = combine<op>(totals[i], load(next, start + i));
      }
      finish([&](size_t i) { return totals[i]; }, output);
    }
    size_t offset = start * sizeof(T);
    if (twin)
      copy(static_cast<char*>(twin) + offset, static_cast<char*>(output) + offset, length * sizeof(T));
  }
}

template <Op op, class T>
void fold_anywhere(void* output, void* twin, const void* const* parts, int number, size_t count) {
  fold<op, T>(output, twin, parts, number, count);
}

#if defined(__x86_64__)
// Chosen when it runs, since an image is built on one machine and used on others.
template <Op op, class T>
[[gnu::target("avx2")]] void fold_with_avx2(void* output, void* twin, const void* const* parts, int number,
                                            size_t count) {
  fold<op, T>(output, twin, parts, number, count);
}
#endif

template <Op op, class T>
Kernel best() {
#if defined(__x86_64__)
  // Integers are seldom reduced in bulk, and each kernel lengthens the build.
  if constexpr (!std::is_integral_v<T>) {
    if (__builtin_cpu_supports("avx2")) return fold_with_avx2<op, T>;
  }
#endif
  return fold_anywhere<op, T>;
}

template <class T>
Kernel kernel_for(int op) {
  if (op == kMin) return best<kMin, T>();
  if (op == kMax) return best<kMax, T>();
  if constexpr (std::is_integral_v<T>) {
    using Bits = std::make_unsigned_t<T>;
    if (op >= kBand)
      return op == kBand ? best<kBand, Bits>() : op == kBor ? best<kBor, Bits>() : best<kBxor, Bits>();
    return op == kSum ? best<kSum, Bits>() : best<kProduct, Bits>();
  } else {
    return op == kSum ? best<kSum, T>() : op == kAvg ? best<kAvg, T>() : best<kProduct, T>();
  }
}

// A twin needs two parts or more.
inline void reduce(Code code, void* output, void* twin, const std::vector<const void*>& parts,
                   size_t nbytes) {
  // In the order of `library.py`.
  static constexpr Kernel (*kKinds[])(int) = {kernel_for<Half>,    kernel_for<BFloat16>, kernel_for<float>,
                                              kernel_for<double>,  kernel_for<uint8_t>,  kernel_for<int8_t>,
                                              kernel_for<int16_t>, kernel_for<int32_t>,  kernel_for<int64_t>};
  if (parts.size() == 1) return void(std::memmove(output, parts[0], nbytes));
  kKinds[code.kind](code.op)(output, twin, parts.data(), parts.size(), nbytes / code.itemsize);
}
