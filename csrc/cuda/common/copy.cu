// A block moves a square of 64 x 64 elements: along the last axis, and across one other. It passes
// through shared memory, so that each side is accessed in its own order.
#include <algorithm>

#include "cuda/common/copy.cuh"
#include "cuda/common/launch.cuh"
#include "cuda/common/octet_tensor.cuh"

namespace ssm::cuda {
namespace {

using copying::Copies, copying::CopyArgs, copying::kMostCopies, copying::Side;

constexpr int kThreads = 256, kSquare = 64, kEach = kSquare * kSquare / kThreads;
constexpr int kAcross = kMaxRank - 2, kAlong = kMaxRank - 1;

// The most that a multiprocessor holds.
#if __CUDA_ARCH__ == 800 || __CUDA_ARCH__ == 900 || __CUDA_ARCH__ == 1000
constexpr int kResidentThreads = 2048;
#else
constexpr int kResidentThreads = 1536;
#endif

// The indices of a block's first element.
struct Corner {
  int64_t at[kMaxRank];

  __device__ explicit Corner(const CopyArgs& args) {
    unsigned rest = blockIdx.x - args.first_block;
#pragma unroll
    for (int axis = kAlong; axis > 0; --axis) at[axis] = args.count[axis].take(rest);
    at[0] = rest, at[kAcross] *= kSquare, at[kAlong] *= kSquare;
  }

  __device__ int64_t offset(const Side& side) const {
    return side.elements.offset(at[0], at[1], at[2], at[3], at[4]);
  }
};

// A thread's elements of its block's square.
class Places {
 public:
  __device__ Places(const CopyArgs& args, const Side& side, Corner corner) {
    const bool across_first = side.across_first;
    int64_t* const at = corner.at;
    const int fast = threadIdx.x % kSquare, slow = threadIdx.x / kSquare;
    const int row = across_first ? fast : slow, column = across_first ? slow : fast;
    at[kAcross] += row, at[kAlong] += column;
    const int64_t rows = args.rows - at[kAcross], columns = side.width - at[kAlong];
    left_ = (across_first ? rows : columns) > 0 ? (across_first ? columns : rows) : 0;
    first_ = corner.offset(side);
    step_ = kApart * (across_first ? side.elements.stride[kAlong] : side.elements.stride[kAcross]);
    first_cell_ = row * (kSquare + 1) + column;
    cell_step_ = across_first ? kApart : kApart * (kSquare + 1);
  }

  __device__ bool exists(int i) const { return i * kApart < left_; }
  __device__ int64_t offset(int i) const { return exists(i) ? first_ + i * step_ : kAbsent; }
  __device__ int cell(int i) const { return first_cell_ + i * cell_step_; }

 private:
  static constexpr int kApart = kThreads / kSquare;

  int64_t first_, step_, left_;
  int first_cell_, cell_step_;
};

__global__ void __launch_bounds__(kThreads) copy_kernel(const __grid_constant__ Copies copies) {
  __shared__ float square[kSquare * (kSquare + 1)];
  const CopyArgs& args = copies.own();
  const Corner corner(args);
  const Places from(args, args.from, corner), to(args, args.to, corner);
  float values[kEach];
  args.from.elements.gather(values, [&](int i) { return from.offset(i); });
  if (args.to.across_first != args.from.across_first) {
#pragma unroll
    for (int i = 0; i < kEach; ++i) square[from.cell(i)] = values[i];
    __syncthreads();
#pragma unroll
    for (int i = 0; i < kEach; ++i) values[i] = square[to.cell(i)];
  }
#pragma unroll
  for (int i = 0; i < kEach; ++i) {
    if (to.exists(i)) {
      store_float(args.to.elements.data, args.to.elements.dtype, to.offset(i), values[i]);
    }
  }
}

// A thread's words of a 16-bit square, which has a line for each index on the side's slow axis.
template <typename Word>
struct Words {
  static constexpr int kElements = sizeof(Word) / sizeof(uint16_t);
  static constexpr int kInLine = kSquare / kElements, kLinesApart = kThreads / kInLine;
  static constexpr int kCount = kSquare / kLinesApart;

  int line = threadIdx.x / kInLine, first = threadIdx.x % kInLine * kElements;
  uint16_t* start;
  int64_t stride;
  int lines, length;  // Of the part of the square that exists.

  __device__ Words(const CopyArgs& args, const Side& side, const Corner& corner) {
    const int64_t rows = args.rows - corner.at[kAcross], columns = side.width - corner.at[kAlong];
    stride = side.across_first ? side.elements.stride[kAlong] : side.elements.stride[kAcross];
    start =
        static_cast<uint16_t*>(side.elements.data) + corner.offset(side) + line * stride + first;
    lines = min(side.across_first ? columns : rows, int64_t{kSquare});
    length = min(side.across_first ? rows : columns, int64_t{kSquare});
  }

  __device__ bool exists(int i, int place) const {
    return line + i * kLinesApart < lines && place < length;
  }
  __device__ bool exists(int i) const { return exists(i, first); }
  __device__ Word* at(int i) const {
    return reinterpret_cast<Word*>(start + i * kLinesApart * stride);
  }
};

using Octets = Words<uint4>;
using Singles = Words<uint16_t>;

// A square of 16-bit elements, in the order of the side that it is read from.
struct Turner {
  union {
    uint32_t pairs[kSquare][kSquare / 2 + 1];
    uint16_t singles[kSquare][kSquare + 2];
  };

  __device__ void read(const Octets& from) {
    uint4 octets[Octets::kCount];
#pragma unroll
    for (int i = 0; i < Octets::kCount; ++i)
      octets[i] = from.exists(i) ? ptx::load(from.at(i)) : uint4{};
#pragma unroll
    for (int i = 0; i < Octets::kCount; ++i) {
      uint32_t* to = &pairs[from.line + i * Octets::kLinesApart][from.first / 2];
      to[0] = octets[i].x, to[1] = octets[i].y, to[2] = octets[i].z, to[3] = octets[i].w;
    }
  }

  __device__ void read(const Singles& from) {
    uint16_t values[Singles::kCount];
#pragma unroll
    for (int i = 0; i < Singles::kCount; ++i) values[i] = from.exists(i) ? __ldg(from.at(i)) : 0;
#pragma unroll
    for (int i = 0; i < Singles::kCount; ++i)
      singles[from.line + i * Singles::kLinesApart][from.first] = values[i];
  }

  __device__ void write(const Octets& to) const {
#pragma unroll
    for (int i = 0; i < Octets::kCount; ++i) {
      const int line = to.line + i * Octets::kLinesApart;
      const auto pair = [&](int k) {
        return __byte_perm(pairs[to.first + k][line / 2], pairs[to.first + k + 1][line / 2],
                           line % 2 ? 0x7632 : 0x5410);
      };
      if (to.exists(i)) *to.at(i) = {pair(0), pair(2), pair(4), pair(6)};
    }
  }

  // A line's threads start at its first whole sector, so that they cut no sector between them.
  __device__ void write(const Singles& to) const {
    constexpr int kSector = 32 / sizeof(uint16_t);
#pragma unroll
    for (int i = 0; i < Singles::kCount; ++i) {
      uint16_t* const start = to.at(i) - to.first;
      const int skipped = -(reinterpret_cast<uintptr_t>(start) / sizeof(uint16_t)) % kSector;
      const int place = (to.first + skipped) % kSquare;
      if (to.exists(i, place)) start[place] = singles[place][to.line + i * Singles::kLinesApart];
    }
  }
};

// For one type of 16 bits, which the two sides have contiguous on different axes.
__global__ void __launch_bounds__(kThreads, kResidentThreads / kThreads)
    turn_kernel(const __grid_constant__ Copies copies) {
  __shared__ Turner square;
  const CopyArgs& args = copies.own();
  const Corner corner(args);
  args.from.octets ? square.read(Octets(args, args.from, corner))
                   : square.read(Singles(args, args.from, corner));
  __syncthreads();
  args.to.octets ? square.write(Octets(args, args.to, corner))
                 : square.write(Singles(args, args.to, corner));
}

bool only_turns(const Side& to, const Side& from) {
  return from.elements.data && from.elements.dtype == to.elements.dtype &&
         element_bytes(to.elements.dtype) == 2 && to.across_first != from.across_first &&
         (to.across_first ? from : to).elements.stride[kAlong] == 1;
}

// An axis that one side has contiguous, or else the longest.
int axis_across(const TensorView& to, const TensorView& from) {
  for (int axis = 0; axis < to.rank - 1; ++axis) {
    if (to.size[axis] > 1 && (to.stride[axis] == 1 || from.stride[axis] == 1)) return axis;
  }
  return static_cast<int>(std::max_element(to.size, to.size + to.rank - 1) - to.size);
}

TensorView arranged(TensorView view, int across) {
  if (!view.present()) return view;
  std::rotate(view.size + across, view.size + across + 1, view.size + view.rank - 1);
  std::rotate(view.stride + across, view.stride + across + 1, view.stride + view.rank - 1);
  while (view.rank < kMaxRank) view = unsqueeze(view, 0);
  return view;
}

Side side_of(const TensorView& view) {
  const bool across_first = view.size[kAcross] > 1 && view.stride[kAcross] == 1;
  return {Elements<kMaxRank>(view), view.size[kAlong], across_first,
          has_whole_octets(across_first ? transpose(view, kAcross, kAlong) : view)};
}

}  // namespace

void CopyBatch::add(const TensorView& to, const TensorView& from) {
  if (!to.present()) return;
  const int across = axis_across(to, from);
  const TensorView target = arranged(to, across);
  const Side written = side_of(target), read = side_of(arranged(from, across));
  Queue& queue = only_turns(written, read) ? turning_ : general_;
  if (queue.count == kMostCopies) finish();
  CopyArgs& args = queue.copies.each[queue.count++];
  args = {written, read, {}, target.size[kAcross], static_cast<unsigned>(queue.blocks)};
  int64_t blocks = 1;
  for (int axis = 0; axis < kMaxRank; ++axis) {
    const int64_t count = ceil_div(target.size[axis], axis < kAcross ? 1 : kSquare);
    args.count[axis] = Divisor(count), blocks *= count;
  }
  queue.blocks += blocks;
}

void CopyBatch::finish() {
  const auto run = [&](void (*kernel)(Copies), Queue& queue) {
    for (int i = queue.count; i < kMostCopies; ++i) queue.copies.each[i].first_block = UINT32_MAX;
    launch(kernel, {queue.blocks, kThreads}, stream_, queue.copies);
    queue.count = queue.blocks = 0;
  };
  run(copy_kernel, general_);
  run(turn_kernel, turning_);
}

void copy(const TensorView& to, const TensorView& from, StreamHandle stream) {
  CopyBatch batch(stream);
  batch.add(to, from);
  batch.finish();
}

}  // namespace ssm::cuda
