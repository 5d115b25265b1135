#include <algorithm>

#include "cuda/common/tiles/operand_tensor.cuh"
#include "cuda/common/tiles/split.cuh"

namespace ssm::cuda {
namespace {

constexpr int kThreads = 256;

struct SplitJob {
  DeviceView<4> given;
  uint4* parts = nullptr;
  int64_t length = 1, heads = 1, width = 0, row_vectors = 1, vectors = 0;

  SplitJob(const TensorView& from, const TensorView& to) {
    if (!to.present()) return;
    given = DeviceView<4>(from);
    parts = static_cast<uint4*>(to.data);
    length = from.size[1];
    heads = from.size[2];
    width = from.size[3];
    row_vectors = to.size[3] / kVectorSize;
    vectors = from.size[0] * length * heads * row_vectors;
  }
};

struct SplitArgs {
  SplitJob jobs[2];
};

// A thread splits eight neighbouring values of a row.
__global__ void __launch_bounds__(kThreads) split_kernel(const __grid_constant__ SplitArgs args) {
  const SplitJob& job = args.jobs[blockIdx.y];
  if (global_thread() >= job.vectors) return;
  const int64_t row = global_thread() / job.row_vectors;
  const int64_t vector = global_thread() - row * job.row_vectors;
  const int64_t token = row / job.heads, batch = token / job.length;
  const int64_t column = vector * kVectorSize;
  const int64_t first =
      job.given.offset(batch, token - batch * job.length, row - token * job.heads, column);
  float values[kVectorSize];
  job.given.gather(values, [&](int i) {
    return column + i < job.width ? first + i * job.given.stride[3] : kAbsent;
  });
  uint4 high, low;
  tiles::split_pair(values[0], values[1], high.x, low.x);
  tiles::split_pair(values[2], values[3], high.y, low.y);
  tiles::split_pair(values[4], values[5], high.z, low.z);
  tiles::split_pair(values[6], values[7], high.w, low.w);
  job.parts[2 * row * job.row_vectors + vector] = high;
  job.parts[(2 * row + 1) * job.row_vectors + vector] = low;
}

}  // namespace

OperandTensor::OperandTensor(const TensorView& given, DType type, Workspace& workspace,
                             bool time_major)
    : staged_(type == DType::kFloat32 ? Staged(given)
                                      : Staged(given, type, workspace, time_major)) {
  if (type != DType::kFloat32 || !given.present()) return;
  TensorView shape = given;
  shape.size[2] *= 2;
  parts_ = take_padded(shape, DType::kBFloat16, workspace);
}

void OperandTensor::split(const OperandTensor& first, const OperandTensor& second,
                          StreamHandle stream) {
  const SplitArgs args{
      {{first.staged_.view(), first.parts_}, {second.staged_.view(), second.parts_}}};
  const int64_t vectors = std::max(args.jobs[0].vectors, args.jobs[1].vectors);
  launch(split_kernel, {ceil_div(vectors, kThreads), kThreads}, stream, args, /*y_blocks=*/2);
}

}  // namespace ssm::cuda
