// The norm's forward pass. With u = x + residual, and v = u * silu(z) if the gate comes first or
// else u:
//
//   y = v / sqrt(mean(v^2) + eps) * weight + bias, times silu(z) if the gate comes last
//
// A row group (row_group.cuh) loads its fragments, reduces the squares, and scales them. If it is
// wider than a warp, the reduction goes through `scratch` in shared memory, with one barrier.
#include "cuda/common/dependent_launch.cuh"
#include "cuda/rms_norm/row_group.cuh"

namespace ssm::cuda::rms_norm {
namespace {

struct ForwardArgs : NormArgs {
  VectorView<4> y, sum;
};

// A Fragment is the vectors that a thread holds at once.
template <typename Io>
class Fragment {
 public:
  __device__ __forceinline__ Fragment(const ForwardArgs& args, const RowGroup<Io>& threads,
                                      Index<Io> first)
      : args_(args) {
    typename Io::Raw x[kThreadVectors];
#pragma unroll
    for (int k = 0; k < kThreadVectors; ++k) {
      coords_[k] = threads.coord(threads.first_row, threads.first_row < args.rows, first, k);
      coords_[k].load(x[k], args.x);
      coords_[k].load(z_[k], args.z);
    }
#pragma unroll
    for (int k = 0; k < kThreadVectors; ++k) {
      coords_[k].widen(v_[k], x[k], args.x);
      coords_[k].add(v_[k], args.residual);
    }
#pragma unroll
    for (int k = 0; k < kThreadVectors; ++k) {
      coords_[k].template store<OtherIo<Io>>(v_[k], args.sum);
      if (args.gates_first) gate(k);
    }
  }

  __device__ __forceinline__ float squares() const {
    float sum = 0.0f;
#pragma unroll
    for (const FloatVector& vector : v_) {
#pragma unroll
      for (const float v : vector) sum = fmaf(v, v, sum);
    }
    return sum;
  }

  __device__ __forceinline__ void finish(float scale) {
#pragma unroll
    for (int k = 0; k < kThreadVectors; ++k) {
#pragma unroll
      for (float& v : v_[k]) v *= scale;
      coords_[k].multiply(v_[k], args_.weight);
      coords_[k].add(v_[k], args_.bias);
      if (args_.gates_last) gate(k);
      coords_[k].store(v_[k], args_.y);
    }
  }

 private:
  __device__ __forceinline__ void gate(int k) {
    FloatVector z;
    coords_[k].widen(z, z_[k], args_.z);
#pragma unroll
    for (int i = 0; i < kVectorSize; ++i) v_[k][i] *= silu(z[i]);
  }

  const ForwardArgs& args_;
  VectorCoord<Io> coords_[kThreadVectors];
  FloatVector v_[kThreadVectors];
  typename Io::Raw z_[kThreadVectors];
};

template <typename Io>
__global__ void __launch_bounds__(kMaxThreads, Io::kPacked ? 2 : 1)
    norm_kernel(const __grid_constant__ ForwardArgs args) {
  __shared__ float2 scratch[kWarpSize];
  const RowGroup<Io> threads(args);
  join_previous_kernel();
  float squares = 0.0f, scale = 0.0f;
  threads.for_each_fragment([&](Index<Io> first, bool sums, bool finishes) {
    Fragment<Io> fragment(args, threads, first);
    if (sums) squares += fragment.squares();
    if (sums && finishes) scale = rsqrtf(threads.mean({squares, 0.0f}, scratch).x + args.eps);
    if (finishes) fragment.finish(scale);
  });
}

}  // namespace

Plan plan(const ForwardParams& p, const Device&, const NoOverrides&) {
  return plan_row_groups(p.shape);
}

void run(const ForwardParams& p, const Plan& plan, void*, StreamHandle stream) {
  const ForwardArgs args{NormArgs(p.shape, p.in, plan), VectorView<4>(p.y), VectorView<4>(p.sum)};
  const int64_t row_groups = p.shape.size == 0 ? 0 : args.rows * p.shape.groups;
  const auto start = [&](auto io) {
    launch_dependent(norm_kernel<decltype(io)>,
                     {ceil_div(row_groups, args.block_rows), args.threads()}, stream, args);
  };
  with_policy(p.shape, {&p.in.x, &p.in.z, &p.y}, {&p.in.weight, &p.in.bias, &p.in.residual, &p.sum},
              start);
}

}  // namespace ssm::cuda::rms_norm
