// Eq. 4: the class mix and the node mix. Both are batched GEMMs of a small square matrix and rows of H elements.
#pragma once

#include "batch_layout.cuh"
#include "gemm.cuh"

namespace aggnn {

constexpr int kMixThreads = 128, kMixColumns = 128;

// Rows that are `stride` elements apart. `data` points to the block's first column.
template <typename T>
struct StridedRows {
  T* data;
  int64_t stride;
};

// One block's problem: out = addend + sum over t < term_count of matrix[t] @ in[t]. All have `size` rows.
template <typename T>
struct MixProblem {
  int size, column_count, term_count;
  StridedRows<const T> in;
  int64_t term_stride;
  StridedRows<const T> addend;  // null for zero; may alias `out`
  StridedRows<T> out;
};

// A block computes 16 * kM rows and 128 columns at a time, 32 columns per warp. The reduction is short, so blocks are
// small enough for several to share a multiprocessor, which overlaps their arithmetic and memory accesses.
template <template <typename...> class Params, typename T, int kM>
struct MixKernel : KernelTraits<Params, T, kMixThreads, kM == 2 ? 3 : 2> {
  static constexpr int kRows = kM * kMmaSize, kDepth = 4 * kVectorSize<T>, kWarpColumns = 2 * kMmaSize;
  using ResultTile = SharedTile<float, kMmaSize, kWarpColumns>;

  union Shared {
    struct {
      SharedTile<T, kRows, kDepth> matrix;
      SharedTile<T, kDepth, kMixColumns> in;
    } operands;
    ResultTile results[kMixThreads / kWarpSize];
  };

  // `matrix_loader` implements load_global(term, row_start, column_start) and store_shared(tile).
  template <typename MatrixLoader>
  AGGNN_DEVICE static void compute_mix(const MixProblem<T>& problem, MatrixLoader matrix_loader, Shared& shared) {
    const int warp = threadIdx.x / kWarpSize, warp_column = warp * kWarpColumns;
    auto& operands = shared.operands;
    for (int row_start = 0; row_start < problem.size; row_start += kRows) {
      WarpGemm<T, kM, 2> gemm;
      TileLoader<T, kDepth, kMixColumns, kMixThreads> in_loader;
      int term = 0, k = 0;
      const auto load_operands = [&] {
        const T* origin = problem.in.data + term * problem.term_stride + k * problem.in.stride;
        in_loader.load_global(origin, problem.in.stride, problem.size - k, problem.column_count);
        matrix_loader.load_global(term, row_start, k);
      };
      load_operands();
      while (term < problem.term_count) {
        in_loader.store_shared(operands.in);
        matrix_loader.store_shared(operands.matrix);
        __syncthreads();
        k += kDepth;
        if (k >= problem.size) k = 0, ++term;
        if (term < problem.term_count) load_operands();
        gemm.template add_matmul<kDepth, wmma::row_major>(operands.matrix.data[0], operands.matrix.kStride,
                                                          &operands.in.data[0][warp_column], operands.in.kStride);
        __syncthreads();
      }
#pragma unroll
      for (int i = 0; i < kM; ++i) {
        gemm.store_shared(i, shared.results[warp]);
        __syncwarp();
        store_results(problem, shared.results[warp], row_start + i * kMmaSize, warp_column);
        __syncwarp();
      }
      __syncthreads();
    }
  }

  // The epilogue: adds problem.addend to one warp's `tile`, and writes the sum to problem.out.
  AGGNN_DEVICE static void store_results(const MixProblem<T>& problem, ResultTile& tile, int row_start, int start) {
    constexpr int kLanesPerRow = kWarpColumns / kVectorSize<T>, kRowsPerPass = kWarpSize / kLanesPerRow;
    const int lane = threadIdx.x % kWarpSize, column = lane % kLanesPerRow * kVectorSize<T>;
    const int count = problem.column_count - start - column;
#pragma unroll 1
    for (int row = lane / kLanesPerRow; row < min(kMmaSize, problem.size - row_start); row += kRowsPerPass) {
      FloatVector<T> sums(&tile.data[row][column]);
      if (problem.addend.data) {
        const T* addend = problem.addend.data + (row_start + row) * problem.addend.stride + start + column;
        sums.add_scaled(1.0f, FloatVector<T>(load_vector(addend, count)));
      }
      store_vector(problem.out.data + (row_start + row) * problem.out.stride + start + column, count, sums.to_vector());
    }
  }
};

// A block computes 128 columns of one node in one direction. With p.transposed, this is also the backward kernel.
template <typename T, int kM>
struct class_mix_fwd_kernel : MixKernel<ClassMixParams, T, kM> {
  using Base = MixKernel<ClassMixParams, T, kM>;
  using Params = ClassMixParams<T>;

  struct MatrixLoader : TileLoader<T, Base::kRows, Base::kDepth, kMixThreads> {
    const T* data;
    int size;

    AGGNN_DEVICE MatrixLoader(const T* data, int size) : data(data), size(size) {}

    AGGNN_DEVICE void load_global(int, int row_start, int k) {
      MatrixLoader::TileLoader::load_global(data + int64_t(row_start) * size + k, size, size - row_start, Base::kDepth);
    }
  };

  static int64_t get_block_count(const Params& p) { return p.node_count * 2 * ceil_div(p.hidden_size, kMixColumns); }

  AGGNN_DEVICE static void run_block(const Params& p, typename Base::Shared& shared) {
    BlockIndex block;
    const int column_start = block.pop_coordinate(ceil_div(p.hidden_size, kMixColumns)) * kMixColumns;
    const int direction = block.pop_coordinate(2);
    const int64_t offset = (block.outer * p.class_count * 2 + direction) * p.hidden_size + column_start;
    const MixProblem<T> problem = {int(p.class_count), int(p.hidden_size - column_start), 1,
                                   {p.x + offset, 2 * p.hidden_size}, 0, {}, {p.out + offset, 2 * p.hidden_size}};
    const T* matrix = p.mixes + (direction ^ p.transposed) * p.padded_count * p.padded_count;
    Base::compute_mix(problem, MatrixLoader(matrix, int(p.padded_count)), shared);
  }
};

// A block computes 128 columns of one of the R rows of one image, and in forward of one part. It loops over the
// image's nodes, so the grid does not depend on the values in `offsets`.
template <typename T, int kM, bool kBackward>
struct NodeMixKernel : MixKernel<NodeMixParams, T, kM> {
  using Base = MixKernel<NodeMixParams, T, kM>;
  using Params = NodeMixParams<T>;

  // Loads one image's attention with coalesced reads, transposes it for backward, and rounds it to `T`.
  struct MatrixLoader {
    static constexpr int kRowsPerPass = kMixThreads / Base::kDepth, kColumnsPerPass = kMixThreads / Base::kRows;
    static constexpr int kPasses = Base::kRows / kRowsPerPass;
    const float* data;
    int64_t direction_stride;
    unsigned row_stride;
    int size;
    float weights[kPasses];

    AGGNN_DEVICE int get_row(int pass) const {
      return kBackward ? threadIdx.x % Base::kRows : pass * kRowsPerPass + threadIdx.x / Base::kDepth;
    }

    AGGNN_DEVICE int get_column(int pass) const {
      return kBackward ? pass * kColumnsPerPass + threadIdx.x / Base::kRows : threadIdx.x % Base::kDepth;
    }

    // Indices are clamped to the last node. The repeated weights multiply zero rows, or give rows that are not stored.
    AGGNN_DEVICE void load_global(int direction, int row_start, int k) {
      const float* matrix = data + direction * direction_stride;
#pragma unroll
      for (int pass = 0; pass < kPasses; ++pass) {
        const unsigned i = min(row_start + get_row(pass), size - 1), j = min(k + get_column(pass), size - 1);
        weights[pass] = (matrix + (kBackward ? i : j))[uint64_t(kBackward ? j : i) * row_stride];
      }
    }

    AGGNN_DEVICE void store_shared(SharedTile<T, Base::kRows, Base::kDepth>& tile) const {
#pragma unroll
      for (int pass = 0; pass < kPasses; ++pass) tile.data[get_row(pass)][get_column(pass)] = T(weights[pass]);
    }
  };

  static int64_t get_block_count(const Params& p) {
    return p.layout.image_count * p.row_count * (kBackward ? 1 : p.part_count) * ceil_div(p.hidden_size, kMixColumns);
  }

  // Copies row_count rows from `in` to `out`, or fills them with NaN if in.data is null.
  AGGNN_DEVICE static void copy_rows(StridedRows<const T> in, StridedRows<T> out, int64_t row_count, int column_count) {
    constexpr int kThreadsPerRow = kMixColumns / kVectorSize<T>;
    const int column = threadIdx.x % kThreadsPerRow * kVectorSize<T>;
#pragma unroll 1
    for (int64_t row = threadIdx.x / kThreadsPerRow; row < row_count; row += kMixThreads / kThreadsPerRow) {
      const Vector values = in.data ? load_vector(in.data + row * in.stride + column, column_count - column)
                                    : FloatVector<T>(get_nan()).to_vector();
      store_vector(out.data + row * out.stride + column, column_count - column, values);
    }
  }

  AGGNN_DEVICE static void run_block(const Params& p, typename Base::Shared& shared) {
    using Rows = StridedRows<T>;
    BlockIndex block;
    const int start = block.pop_coordinate(ceil_div(p.hidden_size, kMixColumns)) * kMixColumns;
    const int column_count = int(p.hidden_size - start);
    const int part = block.pop_coordinate(kBackward ? 1 : p.part_count), row = block.pop_coordinate(p.row_count);
    // If `offsets` is invalid, the blocks of image 0 fill the outputs of all nodes with NaN.
    const bool is_invalid = is_marked_invalid(p.attention);
    const Segment image_segment = get_segment(p.layout, block.outer);
    const Segment segment = is_invalid ? Segment{0, block.outer == 0 ? int(p.layout.node_count) : 0} : image_segment;

    const int64_t index = segment.start * p.row_count + row, stride = p.row_count * p.hidden_size;
    const Rows x = {(kBackward ? p.d_x : const_cast<T*>(p.x)) + index * p.hidden_size + start, stride};
    const Rows mixed = {p.mixed + (index * p.part_count + part) * p.hidden_size + start, stride * p.part_count};
    const Rows in = kBackward ? mixed : x, out = kBackward ? x : mixed;
    if (is_invalid || part == 2) {
      return copy_rows({is_invalid ? nullptr : in.data, in.stride}, out, segment.size, column_count);
    }
    const Rows addend = p.part_count == 3 ? Rows{mixed.data + 2 * p.hidden_size, mixed.stride} : x;
    const MixProblem<T> problem = {segment.size, column_count, kBackward ? 2 : 1, {in.data, in.stride}, p.hidden_size,
                                   {kBackward ? addend.data : nullptr, addend.stride}, out};
    const MatrixLoader loader = {p.attention + get_row_offset(p.layout, part, segment.start),
                                 get_row_offset(p.layout, 1, 0), unsigned(p.layout.max_nodes), segment.size};
    Base::compute_mix(problem, loader, shared);
  }
};

template <typename T, int kM>
struct node_mix_fwd_kernel : NodeMixKernel<T, kM, false> {};
template <typename T, int kM>
struct node_mix_bwd_kernel : NodeMixKernel<T, kM, true> {};

}  // namespace aggnn
