#include "cuda/chunk_scan/gate.cuh"
#include "cuda/common/tiles/rows.cuh"
#include "cuda/common/tiles/tile.cuh"

namespace ssm::cuda::chunk_scan {
namespace {

using namespace tiles;

constexpr int kThreads = 256, kStepsAtOnce = 2;

struct GateArgs {
  Rows inner, factor, grad_y, z;
  unsigned head_pieces, heads, step_blocks, runs;
  int64_t length;
};

// A thread has one piece of a few steps.
template <typename T>
__global__ void __launch_bounds__(kThreads)
    split_gate_kernel(const __grid_constant__ GateArgs args) {
  const unsigned piece = blockIdx.x % args.step_blocks * kThreads + threadIdx.x,
                 run = blockIdx.x / args.step_blocks;
  const int64_t batch = run / args.runs, first = int64_t{run % args.runs} * kStepsAtOnce,
                head = piece / args.head_pieces;
  if (head >= args.heads) return;
  const auto at = [&](const Rows& rows, int i) {
    char* row = rows.data + batch * rows.batch_bytes +
                min(first + i, args.length - 1) * rows.step_bytes + head * rows.head_bytes;
    return reinterpret_cast<uint4*>(row) + piece % args.head_pieces;
  };
  constexpr int kCount = kPieceBytes / sizeof(T);
  struct alignas(kPieceBytes) Piece {
    T v[kCount];
  } grad_y[kStepsAtOnce], z[kStepsAtOnce];
  unrolled<kStepsAtOnce>([&](int i) {
    reinterpret_cast<uint4&>(grad_y[i]) = *at(args.grad_y, i),
    reinterpret_cast<uint4&>(z[i]) = *at(args.z, i);
  });
  unrolled<kStepsAtOnce>([&](int i) {
    Piece inner, factor;
    unrolled<kCount>([&](int k) {
      const float gate = z[i].v[k], s = sigmoid(gate),
                  scaled = static_cast<float>(grad_y[i].v[k]) * s;
      inner.v[k] = scaled * gate, factor.v[k] = scaled * fmaf(gate, 1.0f - s, 1.0f);
    });
    if (first + i >= args.length) return;
    *at(args.inner, i) = reinterpret_cast<uint4&>(inner);
    if (args.factor.data) *at(args.factor, i) = reinterpret_cast<uint4&>(factor);
  });
}

}  // namespace

void split_gate(const TensorView& inner, const TensorView& factor, const TensorView& grad_y,
                const TensorView& z, StreamHandle stream) {
  const int64_t head_pieces = z.size[3] * element_bytes(z.dtype) / kPieceBytes;
  const int64_t step_blocks = ceil_div(z.size[2] * head_pieces, kThreads),
                runs = ceil_div(z.size[1], kStepsAtOnce);
  const auto u = [](int64_t count) { return static_cast<unsigned>(count); };
  const GateArgs args{{inner, false}, {factor, false}, {grad_y, false}, {z, false}, u(head_pieces),
                      u(z.size[2]),   u(step_blocks),  u(runs),         z.size[1]};
  const auto kernel = z.dtype == DType::kFloat32   ? split_gate_kernel<float>
                      : z.dtype == DType::kFloat16 ? split_gate_kernel<__half>
                                                   : split_gate_kernel<__nv_bfloat16>;
  launch(kernel, {z.size[0] * runs * step_blocks, kThreads}, stream, args);
}

}  // namespace ssm::cuda::chunk_scan
