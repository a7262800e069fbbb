// Copies between two layouts of the same values on the host.

#pragma once

#include <ATen/TensorIterator.h>

#include <cstring>

#include "target.h"

namespace {

// In tiles that stay in the cache, along the longer side. torch's own copy follows its output, and takes
// several times as long over a transposed tensor.
template <size_t kItemBytes>
void copy_plane(char** data, const int64_t* strides, int64_t length, int64_t rows) {
  constexpr int64_t kTile = 1024, kSide = 32;
  int64_t to = strides[0], from = strides[1], to_row = strides[2], from_row = strides[3];
  if (to == kItemBytes && from == kItemBytes && length >= kSide) {
    for (int64_t row = 0; row < rows; ++row)
      std::memcpy(data[0] + row * to_row, data[1] + row * from_row, length * kItemBytes);
    return;
  }
  if (length < std::min(rows, kSide)) std::swap(length, rows), std::swap(to, to_row), std::swap(from, from_row);
  int64_t height = std::min(rows, kSide), width = kTile / std::max<int64_t>(height, 1);
  for (int64_t top = 0; top < rows; top += height) {
    for (int64_t left = 0; left < length; left += width) {
      for (int64_t row = top; row < std::min(top + height, rows); ++row) {
        char *target = data[0] + row * to_row + left * to, *source = data[1] + row * from_row + left * from;
#pragma GCC unroll 4
        for (int64_t count = std::min(width, length - left); count; --count, target += to, source += from)
          std::memcpy(target, source, kItemBytes);
      }
    }
  }
}

void copy_strided(const Tensor& target, const Tensor& source) {
  static constexpr std::array planes{copy_plane<1>, copy_plane<2>, copy_plane<4>, copy_plane<8>, copy_plane<16>};
  auto pair = at::TensorIteratorConfig().add_output(target).add_const_input(source).build();
  pair.for_each(at::TensorIterator::loop2d_t(*planes.at(__builtin_ctz(target.itemsize()))));
}

}  // namespace
