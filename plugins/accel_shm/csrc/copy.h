// Copies to and from shared memory.

#pragma once

#if defined(__x86_64__)
#include <immintrin.h>
#endif

#include <cstring>

#if defined(__x86_64__)
[[gnu::target("avx2")]] inline size_t copy_lines(char* target, const char* source, size_t nbytes) {
  for (size_t at = 0; at + 64 <= nbytes; at += 64) {
    auto* from = reinterpret_cast<const __m256i*>(source + at);
    auto* to = reinterpret_cast<__m256i*>(target + at);
    __m256i first = _mm256_loadu_si256(from), second = _mm256_loadu_si256(from + 1);
    _mm256_storeu_si256(to, first), _mm256_storeu_si256(to + 1, second);
  }
  return nbytes / 64 * 64;
}
#endif

// On AMD's cores the instruction that memcpy takes for these sizes is slow where another core has the lines.
inline void copy(void* target, const void* source, size_t nbytes) {
  if (target == source) return;  // this rank's own share of an all_gather in place
  size_t done = 0;
#if defined(__x86_64__)
  static const bool has_own_loop = __builtin_cpu_is("amd") && __builtin_cpu_supports("avx2");
  if (has_own_loop) done = copy_lines(static_cast<char*>(target), static_cast<const char*>(source), nbytes);
#endif
  if (done < nbytes)
    std::memcpy(static_cast<char*>(target) + done, static_cast<const char*>(source) + done, nbytes - done);
}

// As `copy`, but past the caches where the processor can. The target starts a cache line.
inline void stream(void* target, const void* source, size_t nbytes) {
  size_t done = 0;
#if defined(__x86_64__)
  for (; done + sizeof(__m128i) <= nbytes; done += sizeof(__m128i)) {
    size_t index = done / sizeof(__m128i);
    _mm_stream_si128(static_cast<__m128i*>(target) + index,
                     _mm_loadu_si128(static_cast<const __m128i*>(source) + index));
  }
  _mm_sfence();  // no atomic orders these stores
#endif
  copy(static_cast<char*>(target) + done, static_cast<const char*>(source) + done, nbytes - done);
}
