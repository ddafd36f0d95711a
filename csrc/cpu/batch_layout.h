// Access to BatchLayout::offsets. Call `has_valid_offsets` before `get_segment` or `find_segment`.
#pragma once

#include <algorithm>
#include <cmath>

#include "../params.h"

namespace aggnn::cpu {

// The nodes [start, start + size) of one image.
struct Segment {
  int64_t start, size;
};

inline Segment get_segment(const BatchLayout& layout, int64_t image) {
  return {layout.offsets[image], int64_t(layout.offsets[image + 1]) - layout.offsets[image]};
}

// Returns the segment that contains `node`.
inline Segment find_segment(const BatchLayout& layout, int64_t node) {
  const int32_t* const end = std::upper_bound(layout.offsets, layout.offsets + layout.image_count, node);
  return get_segment(layout, end - layout.offsets - 1);
}

inline int64_t get_max_segment_size(const BatchLayout& layout) { return std::min(layout.max_nodes, layout.node_count); }

// Returns whether `offsets` increases from 0 to node_count in steps of at most max_nodes.
inline bool has_valid_offsets(const BatchLayout& layout) {
  for (int64_t image = 0; image < layout.image_count; ++image) {
    if (const int64_t size = get_segment(layout, image).size; size < 0 || size > layout.max_nodes) return false;
  }
  return layout.offsets[0] == 0 && layout.offsets[layout.image_count] == layout.node_count;
}

// Fills the output for invalid offsets, unless x is null. The all-ones bit pattern is NaN in both fp32 and bf16.
template <typename T>
void fill_nan(T* x, int64_t count) {
  if (x) std::fill_n(reinterpret_cast<unsigned char*>(x), count * sizeof(T), 0xff);
}

}  // namespace aggnn::cpu
