#include "cuda/chunk_scan/carry.cuh"
#include "cuda/common/copy.cuh"
#include "cuda/common/sequences.cuh"

namespace ssm::cuda::chunk_scan {
namespace {

constexpr int kThreads = 256;

struct CarryArgs {
  Elements<5> entering, terms;
  Elements<4> first, last;
  const float* decays;
  int64_t rows, term_rows, heads, channels, states;
  unsigned head_blocks;
  bool reverse;
};

// A thread has one value of the state.
__global__ void __launch_bounds__(kThreads) carry_kernel(const __grid_constant__ CarryArgs args) {
  constexpr int kAtOnce = 8;
  const int64_t i = int64_t{blockIdx.x % args.head_blocks} * kThreads + threadIdx.x;
  const int64_t p = i / args.states, n = i % args.states;
  const int64_t head = blockIdx.x / args.head_blocks % args.heads,
                batch = blockIdx.x / args.head_blocks / args.heads;
  if (p >= args.channels) return;
  const int64_t first_term = args.terms.offset(batch, 0, head, p, n),
                first_entering = args.entering.offset(batch, 0, head, p, n);
  const float* first_decay = args.decays + batch * args.rows * args.heads + head;
  float state = args.first.load(batch, head, p, n);
  for (int64_t done = 0; done < args.rows; done += kAtOnce) {
    const auto row = [&](int k) { return args.reverse ? args.rows - 1 - done - k : done + k; };
    const auto has_term = [&](int k) { return done + k < args.term_rows; };
    float terms[kAtOnce], decays[kAtOnce];
#pragma unroll
    for (int k = 0; k < kAtOnce; ++k)
      decays[k] = has_term(k) ? first_decay[row(k) * args.heads] : 1.0f;
    args.terms.gather(terms, [&](int k) {
      return has_term(k) ? first_term + row(k) * args.terms.stride[1] : kAbsent;
    });
#pragma unroll
    for (int k = 0; k < kAtOnce; ++k) {
      if (done + k < args.rows)
        static_cast<float*>(args.entering.data)[first_entering + row(k) * args.entering.stride[1]] =
            state;
      state = decays[k] == kRestarts ? terms[k] : fmaf(decays[k], state, terms[k]);
    }
  }
  args.last.store(state, batch, head, p, n);
}

struct PassArgs {
  Elements<5> to, from;
  TensorView offsets;
  int64_t length, heads, channels, states;
};

// A block has one head of one sequence.
__global__ void __launch_bounds__(kThreads) pass_kernel(const __grid_constant__ PassArgs args) {
  const int64_t row = blockIdx.x / args.heads, head = blockIdx.x % args.heads;
  const auto offset = [&](int64_t at) {
    return max(int64_t{0}, min(load_index(args.offsets, at * args.offsets.stride[0]), args.length));
  };
  if (offset(row) < offset(row + 1)) return;
  for (int64_t p = threadIdx.x / kWarpSize; p < args.channels; p += kThreads / kWarpSize) {
    for (int64_t n = threadIdx.x % kWarpSize; n < args.states; n += kWarpSize) {
      args.to.store(args.from.load(0, row, head, p, n), 0, row, head, p, n);
    }
  }
}

}  // namespace

void carry_states(const Carry& carry, StreamHandle stream) {
  const int64_t* size = carry.entering.size;
  const int64_t head_blocks = ceil_div(size[3] * size[4], kThreads);
  const CarryArgs args{Elements<5>(carry.entering),
                       Elements<5>(carry.terms),
                       Elements<4>(carry.first),
                       Elements<4>(carry.last),
                       carry.decays,
                       size[1],
                       carry.terms.present() ? carry.terms.size[1] : size[1],
                       size[2],
                       size[3],
                       size[4],
                       static_cast<unsigned>(head_blocks),
                       carry.reverse};
  launch(carry_kernel, {size[0] * size[2] * head_blocks, kThreads}, stream, args);
}

void pass_empty_sequences(const TensorView& to, const TensorView& from, const Sequences& sequences,
                          int64_t length, StreamHandle stream) {
  if (length == 0) return copy(to, from, stream);
  if (!to.present() || !sequences.cu_seqlens.present()) return;
  launch(pass_kernel, {to.size[1] * to.size[2], kThreads}, stream,
         PassArgs{Elements<5>(to), Elements<5>(from), sequences.cu_seqlens, length, to.size[2],
                  to.size[3], to.size[4]});
}

}  // namespace ssm::cuda::chunk_scan
