// A block moves a square of 64 x 64 elements: along the last axis, and across one other. It passes
// through shared memory, so that each side is accessed in its own order.
#include <algorithm>

#include "cuda/common/copy.cuh"
#include "cuda/common/divisor.cuh"
#include "cuda/common/elements.cuh"
#include "cuda/common/launch.cuh"
#include "cuda/common/octet_tensor.cuh"
#include "cuda/common/tiles/rows.cuh"

namespace ssm::cuda {
namespace {

constexpr int kThreads = 256, kSquare = 64, kEach = kSquare * kSquare / kThreads;
constexpr int kAcross = kMaxRank - 2, kAlong = kMaxRank - 1;
constexpr int kMostCopies = 4;

struct Side {
  Elements<kMaxRank> elements;
  int64_t width = 0;
  bool across_first = false;  // Neighbouring threads take neighbouring rows.
};

struct CopyArgs {
  Side to, from;
  Divisor count[kMaxRank];  // Of indices, and of squares on the last two axes.
  int64_t rows;
  unsigned first_block;
};

// The copies of one launch. Those that are not used begin past the last block.
struct Copies {
  CopyArgs each[kMostCopies];

  __device__ const CopyArgs& own() const {
    int index = 0;
#pragma unroll
    for (int i = 1; i < kMostCopies; ++i) index += blockIdx.x >= each[i].first_block;
    return each[index];
  }
};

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

// A thread's octets of the square, which has a line for each index on the side's slow axis.
struct Octets {
  static constexpr int kInLine = kSquare / kOctet, kLinesApart = kThreads / kInLine;
  static constexpr int kCount = kSquare / kLinesApart;

  int line = threadIdx.x / kInLine, first = threadIdx.x % kInLine * kOctet;
  uint16_t* start;
  int64_t stride, lines;

  __device__ Octets(const CopyArgs& args, const Side& side, const Corner& corner) {
    const int64_t rows = args.rows - corner.at[kAcross], columns = side.width - corner.at[kAlong];
    stride = side.across_first ? side.elements.stride[kAlong] : side.elements.stride[kAcross];
    start =
        static_cast<uint16_t*>(side.elements.data) + corner.offset(side) + line * stride + first;
    lines = first < (side.across_first ? rows : columns) ? (side.across_first ? columns : rows) : 0;
  }

  __device__ bool exists(int i) const { return line + i * kLinesApart < lines; }
  __device__ uint4* at(int i) const {
    return reinterpret_cast<uint4*>(start + i * kLinesApart * stride);
  }
};

// For one type of 16 bits, which both sides have in whole octets, but on different axes.
__global__ void __launch_bounds__(kThreads) turn_kernel(const __grid_constant__ Copies copies) {
  __shared__ uint32_t square[kSquare][kSquare / 2 + 1];
  const CopyArgs& args = copies.own();
  const Corner corner(args);
  const Octets from(args, args.from, corner), to(args, args.to, corner);
  uint4 octets[Octets::kCount];
#pragma unroll
  for (int i = 0; i < Octets::kCount; ++i)
    octets[i] = from.exists(i) ? ptx::load(from.at(i)) : uint4{};
#pragma unroll
  for (int i = 0; i < Octets::kCount; ++i) {
    uint32_t* pairs = &square[from.line + i * Octets::kLinesApart][from.first / 2];
    pairs[0] = octets[i].x, pairs[1] = octets[i].y, pairs[2] = octets[i].z, pairs[3] = octets[i].w;
  }
  __syncthreads();
#pragma unroll
  for (int i = 0; i < Octets::kCount; ++i) {
    const int line = to.line + i * Octets::kLinesApart;
    const auto pair = [&](int k) {
      return __byte_perm(square[to.first + k][line / 2], square[to.first + k + 1][line / 2],
                         line % 2 ? 0x7632 : 0x5410);
    };
    if (to.exists(i)) *to.at(i) = {pair(0), pair(2), pair(4), pair(6)};
  }
}

bool turns_in_octets(const TensorView& to, const TensorView& from) {
  const auto only_turned = [](const TensorView& along, const TensorView& across) {
    return has_whole_octets(along) && has_whole_octets(transpose(across, kAcross, kAlong)) &&
           along.stride[kAcross] != 1;
  };
  return from.present() && from.dtype == to.dtype && element_bytes(to.dtype) == 2 &&
         (only_turned(to, from) || only_turned(from, to));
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
  return {Elements<kMaxRank>(view), view.size[kAlong],
          view.size[kAcross] > 1 && view.stride[kAcross] == 1};
}

// Collects copies that do not depend on each other, for one launch of each kernel.
class Batch {
 public:
  explicit Batch(StreamHandle stream) : stream_(stream) {}

  void add(const TensorView& to, const TensorView& from) {
    if (!to.present()) return;
    const int across = axis_across(to, from);
    const TensorView target = arranged(to, across), source = arranged(from, across);
    Queue& queue = queues_[turns_in_octets(target, source)];
    if (queue.count == kMostCopies) finish();
    CopyArgs& args = queue.copies.each[queue.count++];
    args = {side_of(target),
            side_of(source),
            {},
            target.size[kAcross],
            static_cast<unsigned>(queue.blocks)};
    int64_t blocks = 1;
    for (int axis = 0; axis < kMaxRank; ++axis) {
      const int64_t count = ceil_div(target.size[axis], axis < kAcross ? 1 : kSquare);
      args.count[axis] = Divisor(count), blocks *= count;
    }
    queue.blocks += blocks;
  }

  void finish() {
    for (Queue& queue : queues_) {
      for (int i = queue.count; i < kMostCopies; ++i) queue.copies.each[i].first_block = UINT32_MAX;
      launch(queue.kernel, {queue.blocks, kThreads}, stream_, queue.copies);
      queue.count = queue.blocks = 0;
    }
  }

 private:
  struct Queue {
    void (*kernel)(Copies);
    Copies copies{};
    int count = 0;
    int64_t blocks = 0;
  };

  StreamHandle stream_;
  Queue queues_[2] = {{copy_kernel}, {turn_kernel}};
};

}  // namespace

void copy(const TensorView& to, const TensorView& from, StreamHandle stream) {
  Batch batch(stream);
  batch.add(to, from);
  batch.finish();
}

TensorView take_padded(const TensorView& like, DType dtype, Workspace& workspace) {
  if (!like.present()) return like;
  const int64_t piece = tiles::kPieceBytes / element_bytes(dtype);
  TensorView view = like;
  int64_t& width = view.size[view.rank - 1];
  width = std::max<int64_t>(ceil_div(width, piece), 1) * piece;
  view.dtype = dtype;
  return workspace.take_contiguous(view);
}

Staged::Staged(const TensorView& given, DType dtype, Workspace& workspace)
    : given_(given), copied_(copies(given, dtype)) {
  view_ = copied_ ? take_padded(given, dtype, workspace) : given;
}

bool Staged::copies(const TensorView& given, DType dtype) {
  return given.present() && !(given.dtype == dtype && tiles::has_whole_pieces(given));
}

void Staged::copy_in(StreamHandle stream) const {
  if (copied_) copy(view_, given_, stream);
}

void Staged::copy_in(std::initializer_list<const Staged*> all, StreamHandle stream) {
  Batch batch(stream);
  for (const Staged* each : all) {
    if (each->copied_) batch.add(each->view_, each->given_);
  }
  batch.finish();
}

void Staged::copy_out(StreamHandle stream) const {
  if (copied_) copy(given_, view_, stream);
}

}  // namespace ssm::cuda
