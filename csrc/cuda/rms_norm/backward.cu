// The norm's backward pass. With v what is normalised, r = 1 / sqrt(mean(v^2) + eps), and e the
// gradient of the norm's own result:
//
//   dv = r * e * weight - v * r^3 * mean(e * weight * v)
//
// The kernel is persistent: there are only as many row groups (row_group.cuh) as run at once. Each
// keeps its group of columns and goes through many rows, so that its partial sums for the weight
// and the bias stay on chip. For each row it loads its fragment, prefetches the next row to L2,
// reduces the two means, and stores the gradients, and y if it is wanted.
//
// Shared memory has two parts. PartialSums is dynamic, and private to each thread. `scratch` serves
// the reduction. It has two buffers that alternate, so that a row costs only one barrier.
#include "cuda/common/parameter_sums.cuh"
#include "cuda/rms_norm/row_group.cuh"

namespace ssm::cuda::rms_norm {
namespace {

struct BackwardArgs : NormArgs {
  NormView<4> grad_y, grad_sum, grad_x, grad_z, grad_residual, y;
  ParameterSums sums;  // It has one part for each row group that works on the same columns.
  int parameters;      // This many parameters need partial sums: none, the weight, or both.
};

// A multiprocessor has registers for this many threads.
template <typename Io>
inline constexpr int kResident = Io::kPacked ? 640 : kMaxThreads;

extern __shared__ float4 shared_partials[];

// A thread keeps its partial sums of the parameters' gradients in shared memory, since it has no
// registers for them.
class PartialSums {
 public:
  enum Parameter { kWeight, kBias };

  // Shared memory is float4[parameters][kQuads][threads], which `quad` indexes.
  static __host__ __device__ constexpr int shared_bytes(int parameters, int threads) {
    return parameters * kQuads * threads * sizeof(float4);
  }

  __device__ __forceinline__ explicit PartialSums(const BackwardArgs& args) : args_(args) {
    for (int i = 0; i < args.parameters * kQuads; ++i) quad(i) = {};
  }

  template <typename Term>
  __device__ __forceinline__ void add(Parameter which, int vector, Term term) const {
    if (which >= args_.parameters) return;
#pragma unroll
    for (int i = 0; i < kVectorSize; i += 4) {
      float4& sum = quad(which * kQuads + (vector * kVectorSize + i) / 4);
      sum = cuda::add(sum, make_float4(term(i), term(i + 1), term(i + 2), term(i + 3)));
    }
  }

  // Moves the sums to the row group's part in global memory. With `adds`, they are added to what is
  // there.
  template <typename Io>
  __device__ __forceinline__ void flush(const RowGroup<Io>& threads, Index<Io> first,
                                        bool adds) const {
    const ParameterSums& sums = args_.sums;
#pragma unroll 1
    for (int i = 0; i < args_.parameters * kQuads; ++i) {
      const VectorCoord<Io> at =
          threads.coord(0, threads.first_row < sums.parts, first, i % kQuads / 2);
      float* to =
          sums.row(threads.first_row, i / kQuads * sums.weight_rows + threads.group) + at.first;
      const float values[] = {quad(i).x, quad(i).y, quad(i).z, quad(i).w};
#pragma unroll
      for (int j = 0; j < 4; ++j) {
        const int element = i % 2 * 4 + j;
        if (element < at.count) to[element] = values[j] + (adds ? to[element] : 0.0f);
      }
      quad(i) = {};
    }
  }

 private:
  static constexpr int kQuads = kThreadVectors * kVectorSize / 4;

  static __device__ __forceinline__ float4& quad(int i) {
    return shared_partials[i * blockDim.x + threadIdx.x];
  }

  const BackwardArgs& args_;
};

// A Fragment is the vectors of one row that a thread holds at once.
template <typename Io>
class Fragment {
 public:
  __device__ __forceinline__ Fragment(const BackwardArgs& args, const RowGroup<Io>& threads,
                                      Index<Io> row, bool exists, Index<Io> first)
      : args_(args) {
    typename Io::Raw x[kThreadVectors];
#pragma unroll
    for (int k = 0; k < kThreadVectors; ++k) {
      const VectorCoord<Io>& at = coords_[k] = threads.coord(row, exists, first, k);
      at.load(x[k], args.x);
      at.load(z_[k], args.z);
      at.load(dy_[k], args.grad_y);
    }
    const Index<Io> next_row = row + static_cast<Index<Io>>(args.sums.parts);
#pragma unroll
    for (int k = 0; k < kThreadVectors; ++k) {
      const VectorCoord<Io> next =
          threads.coord(next_row, exists && next_row < args.rows, first, k);
      for (const auto* tensor : {&args.x, &args.z, &args.grad_y, &args.residual, &args.grad_sum}) {
        if (tensor->data && next.count > 0) ptx::prefetch_l2(next.in(*tensor));
      }
    }
#pragma unroll
    for (int k = 0; k < kThreadVectors; ++k) {
      coords_[k].widen(u_[k], x[k], args.x);
      coords_[k].add(u_[k], args.residual);
    }
  }

  // Adds to the sums of v^2 and of e * weight * v. Wherever the gate is, e * v = dy * u * gate.
  __device__ __forceinline__ void add_sums(float2& sums) const {
#pragma unroll
    for (int k = 0; k < kThreadVectors; ++k) {
      FloatVector dy, gate, slope;
      read(k, dy, gate, slope);
      coords_[k].multiply(dy, args_.weight);
#pragma unroll
      for (int i = 0; i < kVectorSize; ++i) {
        const float gated = u_[k][i] * gate[i], v = args_.gates_first ? gated : u_[k][i];
        sums = {fmaf(v, v, sums.x), fmaf(dy[i], gated, sums.y)};
      }
    }
  }

  __device__ __forceinline__ void finish(float2 means, const PartialSums& partials) const {
    const float r = rsqrtf(means.x + args_.eps);
    const float shared = means.y * r * r * r;
#pragma unroll
    for (int k = 0; k < kThreadVectors; ++k) {
      const VectorCoord<Io>& at = coords_[k];
      if (at.count == 0) continue;
      const FloatVector& u = u_[k];
      FloatVector dy, gate, dz, du, scale;
      read(k, dy, gate, dz);
      partials.add(PartialSums::kWeight, k, [&](int i) { return u[i] * gate[i] * r * dy[i]; });
      partials.add(PartialSums::kBias, k,
                   [&](int i) { return args_.gates_first ? dy[i] : dy[i] * gate[i]; });
#pragma unroll
      for (float& factor : scale) factor = r;
      at.multiply(scale, args_.weight);
      if (args_.y.data) store_y(k, scale, gate);
      if (args_.gates_first) {
#pragma unroll
        for (int i = 0; i < kVectorSize; ++i) {
          const float dv = fmaf(dy[i], scale[i], u[i] * gate[i] * -shared);
          dz[i] *= dv * u[i];
          du[i] = dv * gate[i];
        }
      } else {
#pragma unroll
        for (int i = 0; i < kVectorSize; ++i) {
          du[i] = fmaf(dy[i] * gate[i], scale[i], u[i] * -shared);
          dz[i] *= dy[i];
          scale[i] *= u[i];
        }
        at.add(scale, args_.bias);
#pragma unroll
        for (int i = 0; i < kVectorSize; ++i) dz[i] *= scale[i];
      }
      at.store(dz, args_.grad_z);
      at.add(du, args_.grad_sum);
      at.store(du, args_.grad_x);
      at.template store<OtherIo<Io>>(du, args_.grad_residual);
    }
  }

 private:
  __device__ __forceinline__ void store_y(int k, const FloatVector& scale,
                                          const FloatVector& gate) const {
    FloatVector y;
#pragma unroll
    for (int i = 0; i < kVectorSize; ++i) y[i] = u_[k][i] * scale[i] * gate[i];
    coords_[k].store(y, args_.y);
  }

  // The gate is computed again after the reduction, since there are no registers to keep it in.
  __device__ __forceinline__ void read(int k, FloatVector& dy, FloatVector& gate,
                                       FloatVector& slope) const {
    coords_[k].widen(dy, dy_[k], args_.grad_y);
#pragma unroll
    for (int i = 0; i < kVectorSize; ++i) {
      gate[i] = 1.0f;
      slope[i] = 0.0f;
    }
    if (!args_.z.data) return;
    FloatVector z;
    coords_[k].widen(z, z_[k], args_.z);
#pragma unroll
    for (int i = 0; i < kVectorSize; ++i) {
      gate[i] = silu(z[i]);
      slope[i] = silu_slope(z[i]);
    }
  }

  const BackwardArgs& args_;
  VectorCoord<Io> coords_[kThreadVectors];
  FloatVector u_[kThreadVectors];
  typename Io::Raw z_[kThreadVectors], dy_[kThreadVectors];
};

template <typename Io>
__global__ void __launch_bounds__(kResident<Io>, 1)
    norm_backward_kernel(const __grid_constant__ BackwardArgs args) {
  __shared__ float2 scratch[2][kWarpSize];
  static_assert(sizeof(scratch) + PartialSums::shared_bytes(2, kResident<Io>) <= kBlockSharedBytes);
  const RowGroup<Io> threads(args);
  const PartialSums partials(args);
  const auto rows = static_cast<Index<Io>>(args.rows);
  const auto parts = static_cast<Index<Io>>(args.sums.parts);
  const bool one_fragment =
      !kGeneral<Io> || args.shape.size <= args.row_threads * kThreadVectors * kVectorSize;
  int phase = 0;
  for (Index<Io> done = 0; done < rows; done += parts, phase ^= 1) {
    const Index<Io> row = done + threads.first_row;
    float2 totals{};
    threads.for_each_fragment([&](Index<Io> first, bool sums, bool finishes) {
      const Fragment<Io> fragment(args, threads, row, threads.first_row < parts && row < rows,
                                  first);
      if (sums) fragment.add_sums(totals);
      if (sums && finishes) totals = threads.mean(totals, scratch[phase]);
      if (finishes) fragment.finish(totals, partials);
      if (finishes && !one_fragment) partials.flush(threads, first, done > 0);
    });
  }
  if (one_fragment) partials.flush(threads, 0, false);
}

template <typename Body>
void with_backward_policy(const BackwardParams& p, Body body) {
  with_policy(p.shape, {&p.in.x, &p.in.z, &p.grad_y, &p.grad.x, &p.grad.z, &p.y},
              {&p.in.weight, &p.in.bias, &p.in.residual, &p.grad_sum, &p.grad.residual}, body);
}

// Counts the parameters that need partial sums. Those of the bias come with those of the weight.
int summed_parameters(const BackwardParams& p) {
  return p.grad.bias.present() ? 2 : p.grad.weight.present();
}

ParameterSums take_sums(const BackwardParams& p, const Plan& plan, Workspace& workspace) {
  const Shape& s = p.shape;
  const int64_t bias_rows = p.grad.bias.present() ? s.groups : 0;
  return ParameterSums(summed_parameters(p) > 0, plan.parts, s.groups, bias_rows, s.size,
                       workspace);
}

}  // namespace

Plan plan(const BackwardParams& p, const Device& device, const NoOverrides&) {
  const Shape& s = p.shape;
  Plan plan = plan_row_groups(s);
  with_backward_policy(p, [&](auto io) {
    const int64_t blocks =
        device.multiprocessors * (kResident<decltype(io)> / (plan.row_threads * plan.block_rows));
    const int64_t max_parts = std::max<int64_t>(blocks * plan.block_rows / s.groups, 1);
    plan.parts = s.size == 0 ? 0 : std::min(max_parts, s.rows());
  });
  return plan;
}

int64_t workspace_bytes(const BackwardParams& p, const Plan& plan) {
  return Workspace::measure([&](Workspace& w) { take_sums(p, plan, w); });
}

void run(const BackwardParams& p, const Plan& plan, void* memory, StreamHandle stream) {
  Workspace workspace(memory);
  BackwardArgs args{NormArgs(p.shape, p.in, plan)};
  args.grad_y = NormView<4>(p.grad_y);
  args.grad_sum = NormView<4>(p.grad_sum);
  args.grad_x = NormView<4>(p.grad.x);
  args.grad_z = NormView<4>(p.grad.z);
  args.grad_residual = NormView<4>(p.grad.residual);
  args.y = NormView<4>(p.y);
  args.sums = take_sums(p, plan, workspace);
  args.parameters = summed_parameters(p);
  const int64_t blocks = ceil_div(plan.parts * p.shape.groups, plan.block_rows);
  const int bytes = PartialSums::shared_bytes(args.parameters, args.threads());
  with_backward_policy(p, [&](auto io) {
    const auto kernel = norm_backward_kernel<decltype(io)>;
    // `launch` would not raise the limit at exactly 48 KiB, which the static part then exceeds.
    allow_shared_bytes(reinterpret_cast<const void*>(kernel), bytes);
    launch(kernel, {blocks, args.threads(), bytes}, stream, args);
  });
  args.sums.finish(p.grad.weight, p.grad.bias, stream);
}

}  // namespace ssm::cuda::rms_norm
