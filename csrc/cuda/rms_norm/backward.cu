// The norm's backward pass. With v what is normalised, r = 1 / sqrt(mean(v^2) + eps), and e the
// gradient of the norm's own result:
//
//   dv = r * e * weight - v * r^3 * mean(e * weight * v)
//
// The kernel is persistent: there are only as many row groups (row_group.cuh) as run at once. Each
// keeps its group of columns and goes through many rows, so that its partial sums for the weight
// and the bias stay on chip. For each row it takes its fragment, starts to fetch the next row's,
// reduces the two means, and stores the gradients, and y if it is wanted.
//
// Dynamic shared memory is private to each thread (QuadLayout). `scratch` serves the reduction. It
// has two buffers that alternate, so that a row costs only one barrier.
#include "cuda/common/parameter_sums.cuh"
#include "cuda/rms_norm/row_group.cuh"

namespace ssm::cuda::rms_norm {
namespace {

// These inputs are needed before the reduction.
enum Input { kX, kZ, kGradY, kResidual, kInputs };

// The floats of a fragment take this many quads, of 16 bytes each.
constexpr int kFragmentQuads = kThreadVectors * kVectorSize / 4;

// A thread has some quads of shared memory. Those of PartialSums come first.
struct QuadLayout {
  int count;
  int slopes;          // Those of a Fragment start here.
  int first[kInputs];  // Each input of NextRow starts here.
};

// A warp's quads are interleaved, which puts a thread's at constant offsets.
struct Quads {
  float4* first;

  __device__ __forceinline__ float4& operator[](int i) const { return first[i * kWarpSize]; }
};

struct BackwardArgs : NormArgs {
  VectorView<4> grad_y, grad_sum, grad_x, grad_z, grad_residual, y;
  ParameterSums sums;  // It has one part for each row group that works on the same columns.
  int parameters;      // This many parameters need partial sums: none, the weight, or both.
  QuadLayout quads;
};

// A multiprocessor has registers for this many threads.
template <typename Io>
inline constexpr int kResident = Io::kPacked ? 640 : kMaxThreads;

// A thread keeps its partial sums of the parameters' gradients in shared memory, since it has no
// registers for them.
class PartialSums {
 public:
  enum Parameter { kWeight, kBias };

  __device__ __forceinline__ PartialSums(const BackwardArgs& args, Quads quads)
      : args_(args), quads_(quads) {
    for (int i = 0; i < args.parameters * kFragmentQuads; ++i) quads_[i] = {};
  }

  template <typename Term>
  __device__ __forceinline__ void add(Parameter which, int vector, Term term) const {
    if (which >= args_.parameters) return;
#pragma unroll
    for (int i = 0; i < kVectorSize; i += 4) {
      float4& sum = quads_[which * kFragmentQuads + (vector * kVectorSize + i) / 4];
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
    for (int i = 0; i < args_.parameters * kFragmentQuads; ++i) {
      const VectorCoord<Io> at =
          threads.coord(0, threads.first_row < sums.parts, first, i % kFragmentQuads / 2);
      float* to = sums.row(threads.first_row, i / kFragmentQuads * sums.weight_rows) + at.column;
      const float values[] = {quads_[i].x, quads_[i].y, quads_[i].z, quads_[i].w};
#pragma unroll
      for (int j = 0; j < 4; ++j) {
        const int element = i % 2 * 4 + j;
        if (element < at.count) to[element] = values[j] + (adds ? to[element] : 0.0f);
      }
      quads_[i] = {};
    }
  }

 private:
  const BackwardArgs& args_;
  Quads quads_;
};

// These are the inputs of one vector, as they were in global memory.
template <typename Io>
struct RawInputs {
  typename Io::Raw x, z, grad_y;
  typename OtherIo<Io>::Raw residual;
};

// NextRow fetches a fragment while the thread works on the one before. It copies the inputs to
// shared memory, or with GenericIo only prefetches them to L2.
template <typename Io>
struct NextRow {
  const BackwardArgs& args;
  Quads quads;

  __device__ __forceinline__ void fetch(const RowGroup<Io>& threads, Index<Io> row, bool exists,
                                        Index<Io> first) const {
#pragma unroll
    for (int k = 0; k < kThreadVectors; ++k) {
      // Even a copy of no bytes must be aligned, and a row that does not exist may not be.
      const VectorCoord<Io> at = threads.coord(exists ? row : 0, exists, first, k);
      fetch<Io>(args.x, kX, at, k);
      fetch<Io>(args.z, kZ, at, k);
      fetch<Io>(args.grad_y, kGradY, at, k);
      fetch<OtherIo<Io>>(args.residual, kResidual, at, k);
    }
  }

  // The caller must have waited for the copies.
  __device__ __forceinline__ void take(RawInputs<Io>& raw, const VectorCoord<Io>& at,
                                       int vector) const {
    take<Io>(raw.x, args.x, kX, at, vector);
    take<Io>(raw.z, args.z, kZ, at, vector);
    take<Io>(raw.grad_y, args.grad_y, kGradY, at, vector);
    take<OtherIo<Io>>(raw.residual, args.residual, kResidual, at, vector);
  }

 private:
  // The second half of a float32 vector follows the first halves of all the thread's vectors.
  __device__ __forceinline__ uint4& slot(Input input, int vector, int half) const {
    return reinterpret_cast<uint4&>(
        quads[args.quads.first[input] + half * kThreadVectors + vector]);
  }

  template <typename Policy>
  __device__ __forceinline__ void fetch(const VectorView<4>& tensor, Input input,
                                        const VectorCoord<Io>& at, int vector) const {
    if (!tensor.data) return;
    const char* from = at.in(tensor);
    if constexpr (kGeneral<Io>) {
      if (at.count > 0) ptx::prefetch_l2(from);
    } else {
      ptx::copy_async_or_zero(&slot(input, vector, 0), from, at.count > 0);
      if (Policy::kPacked || tensor.dtype != DType::kFloat32) return;
      ptx::copy_async_or_zero(&slot(input, vector, 1), from + kAccessBytes, at.count > 0);
    }
  }

  template <typename Policy>
  __device__ __forceinline__ void take(typename Policy::Raw& raw, const VectorView<4>& tensor,
                                       Input input, const VectorCoord<Io>& at, int vector) const {
    if (!tensor.data) return;
    if constexpr (kGeneral<Io>) {
      at.template load<Policy>(raw, tensor);
    } else if constexpr (Policy::kPacked) {
      raw = slot(input, vector, 0);
    } else {
      raw.set_words(0, slot(input, vector, 0));
      if (tensor.dtype == DType::kFloat32) raw.set_words(4, slot(input, vector, 1));
    }
  }
};

// A Fragment is the vectors of one row that a thread holds at once.
template <typename Io>
class Fragment {
 public:
  __device__ __forceinline__ Fragment(const BackwardArgs& args, const RowGroup<Io>& threads,
                                      const NextRow<Io>& next, Index<Io> row, bool exists,
                                      Index<Io> first)
      : args_(args), slopes_{&next.quads[args.quads.slopes]} {
    const Index<Io> next_row = row + static_cast<Index<Io>>(args.sums.parts);
    RawInputs<Io> raw[kThreadVectors] = {};
    if (!kGeneral<Io>) ptx::wait_for_copies();
#pragma unroll
    for (int k = 0; k < kThreadVectors; ++k) {
      coords_[k] = threads.coord(row, exists, first, k);
      next.take(raw[k], coords_[k], k);
    }
    if (args.grad_sum.data) {
#pragma unroll
      for (const VectorCoord<Io>& at : coords_) {
        if (at.count > 0) ptx::prefetch_l2(at.in(args.grad_sum));
      }
    }
    next.fetch(threads, next_row, exists && next_row < args.rows, first);
#pragma unroll
    for (int k = 0; k < kThreadVectors; ++k) prepare(k, raw[k]);
  }

  // Adds to the sums of v^2 and of e * weight * v.
  __device__ __forceinline__ void add_sums(float2& sums) const {
#pragma unroll
    for (int k = 0; k < kThreadVectors; ++k) {
      FloatVector e;
      read_e(k, e);
      coords_[k].multiply(e, args_.weight);
#pragma unroll
      for (int i = 0; i < kVectorSize; ++i) {
        sums = {fmaf(v_[k][i], v_[k][i], sums.x), fmaf(e[i], v_[k][i], sums.y)};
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
      const FloatVector& v = v_[k];
      FloatVector e, scale, du, y;
#pragma unroll
      for (float& factor : scale) factor = r;
      at.multiply(scale, args_.weight);
      read_e(k, e);
      partials.add(PartialSums::kWeight, k, [&](int i) { return v[i] * r * e[i]; });
      partials.add(PartialSums::kBias, k, [&](int i) { return e[i]; });
#pragma unroll
      for (int i = 0; i < kVectorSize; ++i) {
        du[i] = fmaf(e[i], scale[i], v[i] * -shared);
        y[i] = v[i] * scale[i];
      }
      if (args_.gates_first) differentiate_gate(k, du);
      if (args_.gates_last) {
        at.add(y, args_.bias);
        differentiate_gate(k, y);
      }
      at.store(y, args_.y);
      at.add(du, args_.grad_sum);
      at.store(du, args_.grad_x);
      at.template store<OtherIo<Io>>(du, args_.grad_residual);
    }
  }

 private:
  __device__ __forceinline__ void prepare(int k, const RawInputs<Io>& raw) {
    const VectorCoord<Io>& at = coords_[k];
    FloatVector values, slope;
    dy_[k] = raw.grad_y;
    at.widen(v_[k], raw.x, args_.x);
    if (args_.residual.data) {
      at.template widen<OtherIo<Io>>(values, raw.residual, args_.residual);
#pragma unroll
      for (int i = 0; i < kVectorSize; ++i) v_[k][i] += values[i];
    }
    if (!args_.z.data) {
      // Values that were left undefined would take registers throughout the loop over rows.
#pragma unroll
      for (float& gate : gate_[k]) gate = 0.0f;
      return;
    }
    at.widen(values, raw.z, args_.z);
#pragma unroll
    for (int i = 0; i < kVectorSize; ++i) {
      gate_[k][i] = silu(values[i]);
      slope[i] = silu_slope(values[i]);
    }
    if (args_.gates_first) {
      multiply(slope, v_[k]);
      multiply(v_[k], gate_[k]);
    } else {
      at.widen(values, dy_[k], args_.grad_y);
      multiply(slope, values);
    }
    ptx::store_shared(&slopes_[2 * k], {slope[0], slope[1], slope[2], slope[3]});
    ptx::store_shared(&slopes_[2 * k + 1], {slope[4], slope[5], slope[6], slope[7]});
  }

  __device__ __forceinline__ void read_e(int k, FloatVector& e) const {
    coords_[k].widen(e, dy_[k], args_.grad_y);
    if (args_.gates_last) multiply(e, gate_[k]);
  }

  // `values` is dv if the gate comes first, and otherwise the norm's own result. This stores dz,
  // and leaves du or y.
  __device__ __forceinline__ void differentiate_gate(int k, FloatVector& values) const {
    const float4 low = slopes_[2 * k], high = slopes_[2 * k + 1];
    FloatVector dz = {low.x, low.y, low.z, low.w, high.x, high.y, high.z, high.w};
    multiply(dz, values);
    coords_[k].store(dz, args_.grad_z);
    multiply(values, gate_[k]);
  }

  static __device__ __forceinline__ void multiply(FloatVector& values, const FloatVector& by) {
#pragma unroll
    for (int i = 0; i < kVectorSize; ++i) values[i] *= by[i];
  }

  const BackwardArgs& args_;
  // These are silu'(z) times u, or times dy if the gate comes last. No registers are left for them.
  Quads slopes_;
  VectorCoord<Io> coords_[kThreadVectors];
  FloatVector v_[kThreadVectors], gate_[kThreadVectors];
  typename Io::Raw dy_[kThreadVectors];
};

using Scratch = float2[2][kWarpSize];

template <typename Io>
__global__ void __launch_bounds__(kResident<Io>, 1)
    norm_backward_kernel(const __grid_constant__ BackwardArgs args) {
  extern __shared__ float4 memory[];
  __shared__ Scratch scratch;
  static_assert(sizeof(scratch) + 3 * kFragmentQuads * kMaxThreads * sizeof(float4) <=
                kBlockSharedBytes);
  const RowGroup<Io> threads(args);
  const unsigned lane = threadIdx.x % kWarpSize;
  const Quads quads{ptx::pinned_shared(memory + (threadIdx.x - lane) * args.quads.count + lane)};
  const PartialSums partials(args, quads);
  const NextRow<Io> next{args, quads};
  const auto rows = static_cast<Index<Io>>(args.rows);
  const auto parts = static_cast<Index<Io>>(args.sums.parts);
  const bool one_fragment =
      !kGeneral<Io> || args.shape.size <= args.row_threads * kThreadVectors * kVectorSize;
  if (!kGeneral<Io>) next.fetch(threads, threads.first_row, threads.first_row < parts, 0);
  int phase = 0;
  for (Index<Io> done = 0; done < rows; done += parts, phase ^= 1) {
    const Index<Io> row = done + threads.first_row;
    float2 totals{};
    threads.for_each_fragment([&](Index<Io> first, bool sums, bool finishes) {
      const Fragment<Io> fragment(args, threads, next, row, threads.first_row < parts && row < rows,
                                  first);
      if (sums) fragment.add_sums(totals);
      if (sums && finishes) totals = threads.mean(totals, scratch[phase]);
      if (finishes) fragment.finish(totals, partials);
      if (finishes && !one_fragment) partials.flush(threads, first, done > 0);
    });
  }
  if (!kGeneral<Io>) ptx::wait_for_copies();
  if (one_fragment) partials.flush(threads, 0, false);
}

template <typename Body>
void with_backward_policy(const BackwardParams& p, const Plan& plan, Body body) {
  if (!plan.copies_ahead) return body(GenericIo{});
  with_policy(p.shape, {&p.in.x, &p.in.z, &p.grad_y, &p.grad.x, &p.grad.z, &p.y},
              {&p.in.weight, &p.in.bias, &p.in.residual, &p.grad_sum, &p.grad.residual}, body);
}

// Counts the parameters that need partial sums. Those of the bias come with those of the weight.
int summed_parameters(const BackwardParams& p) {
  return p.grad.bias.present() ? 2 : p.grad.weight.present();
}

QuadLayout quads_of(const BackwardParams& p, const Plan& plan) {
  const TensorView* inputs[kInputs] = {&p.in.x, &p.in.z, &p.grad_y, &p.in.residual};
  QuadLayout quads{summed_parameters(p) * kFragmentQuads};
  quads.slopes = quads.count;
  if (p.in.z.present()) quads.count += kFragmentQuads;
  for (int input = 0; input < kInputs; ++input) {
    quads.first[input] = quads.count;
    if (!plan.copies_ahead || !inputs[input]->present()) continue;
    quads.count +=
        kThreadVectors * kVectorSize * element_bytes(inputs[input]->dtype) / kAccessBytes;
  }
  return quads;
}

int shared_bytes(const BackwardParams& p, const Plan& plan) {
  return quads_of(p, plan).count * kAccessBytes * plan.row_threads * plan.block_rows;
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
  const auto blocks_with_memory = [&] {
    const int bytes = shared_bytes(p, plan) + sizeof(Scratch) + kReservedSharedBytes;
    return device.shared_bytes / bytes;
  };
  plan.copies_ahead = true;
  plan.copies_ahead = blocks_with_memory() > 0;
  with_backward_policy(p, plan, [&](auto io) {
    plan.copies_ahead = !kGeneral<decltype(io)>;
    const int with_registers = kResident<decltype(io)> / (plan.row_threads * plan.block_rows);
    const int64_t blocks = device.multiprocessors * std::min(with_registers, blocks_with_memory());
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
  args.grad_y = VectorView<4>(p.grad_y);
  args.grad_sum = VectorView<4>(p.grad_sum);
  args.grad_x = VectorView<4>(p.grad.x);
  args.grad_z = VectorView<4>(p.grad.z);
  args.grad_residual = VectorView<4>(p.grad.residual);
  args.y = VectorView<4>(p.y);
  args.sums = take_sums(p, plan, workspace);
  args.quads = quads_of(p, plan);
  args.parameters = summed_parameters(p);
  const int64_t blocks = ceil_div(plan.parts * p.shape.groups, plan.block_rows);
  const int bytes = shared_bytes(p, plan);
  with_backward_policy(p, plan, [&](auto io) {
    const auto kernel = norm_backward_kernel<decltype(io)>;
    // `launch` would not raise the limit at exactly 48 KiB, which the static part then exceeds.
    allow_shared_bytes(reinterpret_cast<const void*>(kernel), bytes);
    launch(kernel, {blocks, args.threads(), bytes}, stream, args);
  });
  args.sums.finish(p.grad.weight, p.grad.bias, stream);
}

}  // namespace ssm::cuda::rms_norm
