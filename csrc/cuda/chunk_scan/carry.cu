#include "cuda/chunk_scan/carry.cuh"
#include "cuda/common/copy.cuh"
#include "cuda/common/math.cuh"
#include "cuda/common/sequences.cuh"

namespace ssm::cuda::chunk_scan {
namespace {

constexpr int kThreads = 256;
constexpr int kCarryThreads = 64;  // Small blocks spread even one head over many multiprocessors.

struct CarryArgs {
  DeviceView<5> entering, terms, first, last;
  const float* decays;
  int64_t rows, term_rows;
  unsigned heads, channels, quads, blocks_per_head;
  bool reverse;
};

// A negative `d` other than kRestarts is applied twice. See carried_decay.
__device__ __forceinline__ float4 carried(float4 state, float d, float4 term) {
  const auto decayed = [d](float4 v) { return make_float4(d * v.x, d * v.y, d * v.z, d * v.w); };
  return d == kRestarts ? term : add(decayed(d < 0.0f ? decayed(state) : state), term);
}

// A thread has four values of the state, and waits for memory once in kAtOnce rows.
__global__ void __launch_bounds__(kCarryThreads)
    carry_kernel(const __grid_constant__ CarryArgs args) {
  constexpr int kAtOnce = 16;
  const unsigned i = blockIdx.x % args.blocks_per_head * kCarryThreads + threadIdx.x;
  const unsigned p = i / args.quads;
  const unsigned head = blockIdx.x / args.blocks_per_head % args.heads;
  const int64_t batch = blockIdx.x / args.blocks_per_head / args.heads;
  if (p >= args.channels) return;
  const auto at = [&](const DeviceView<5>& states, int64_t row) {
    return reinterpret_cast<float4*>(static_cast<float*>(states.data) +
                                     states.offset(batch, row, head, p, 0)) +
           i % args.quads;
  };
  float4 state = args.first.data ? *at(args.first, 0) : float4{};
  const int64_t start = args.reverse ? args.rows - 1 : 0;
  const int64_t ahead = args.reverse ? -1 : 1;
  const float* decay = args.decays + (batch * args.rows + start) * args.heads + head;
  const float4* term = at(args.terms, start);
  float4* entering = at(args.entering, start);
  const int64_t next_decay = ahead * args.heads;
  const int64_t next_term = ahead * (args.terms.stride[1] / 4);
  const int64_t next_entering = ahead * (args.entering.stride[1] / 4);
  for (int64_t done = 0; done < args.rows; done += kAtOnce) {
    const auto left = [&](int64_t rows) {
      return static_cast<int>(min(rows - done, int64_t{kAtOnce}));
    };
    const int rows = left(args.rows);
    const int term_rows = left(args.term_rows);
    float4 held[kAtOnce];  // These hold each row's term, and later the state that enters the row.
    float decays[kAtOnce];
#pragma unroll
    for (int k = 0; k < kAtOnce; ++k, decay += next_decay, term += next_term) {
      decays[k] = k < term_rows ? *decay : 1.0f;
      held[k] = k < term_rows && args.terms.data ? *term : float4{};
    }
#pragma unroll
    for (int k = 0; k < kAtOnce; ++k) {
      const float4 before = state;
      state = carried(before, decays[k], held[k]);
      held[k] = before;
    }
    // The stores come last, because a store is slow while a load from its address is in flight.
#pragma unroll
    for (int k = 0; k < kAtOnce; ++k, entering += next_entering) {
      if (k < rows) *entering = held[k];
    }
  }
  if (args.last.data) *at(args.last, 0) = state;
}

struct CopyEmptyArgs {
  DeviceView<5> to, from;
  TensorView offsets;
  int64_t length, heads, channels, states, from_states;
};

// A block has one head of one sequence. It skips a sequence that a scan is sure to visit, whatever
// the other offsets are.
__global__ void __launch_bounds__(kThreads)
    copy_empty_kernel(const __grid_constant__ CopyEmptyArgs args) {
  const int64_t row = blockIdx.x / args.heads;
  const int64_t head = blockIdx.x % args.heads;
  const int64_t first = max(int64_t{0}, load_index(args.offsets, row * args.offsets.stride[0]));
  if (first < args.length && search_row(args.offsets, first) == row) return;
  for (int64_t p = threadIdx.x / kWarpSize; p < args.channels; p += kThreads / kWarpSize) {
    for (int64_t n = threadIdx.x % kWarpSize; n < args.states; n += kWarpSize) {
      args.to.store(n < args.from_states ? args.from.load(0, row, head, p, n) : 0.0f, 0, row, head,
                    p, n);
    }
  }
}

}  // namespace

void carry_states(const Carry& carry, StreamHandle stream) {
  const int64_t* size = carry.entering.size;
  CarryArgs args;
  args.entering = DeviceView<5>(carry.entering);
  args.terms = DeviceView<5>(carry.terms);
  args.first = DeviceView<5>(carry.first);
  args.last = DeviceView<5>(carry.last);
  args.decays = carry.decays;
  args.rows = size[1];
  args.term_rows = carry.terms.present() ? carry.terms.size[1] : size[1];
  args.heads = size[2];
  args.channels = size[3];
  args.quads = size[4] / 4;
  args.blocks_per_head = ceil_div(size[3] * args.quads, kCarryThreads);
  args.reverse = carry.reverse;
  launch(carry_kernel, {size[0] * size[2] * args.blocks_per_head, kCarryThreads}, stream, args);
}

void copy_empty_sequences(const TensorView& to, const TensorView& from, const Sequences& sequences,
                          int64_t length, StreamHandle stream) {
  if (length == 0) return copy(to, from, stream);
  if (!to.present() || !sequences.cu_seqlens.present()) return;
  CopyEmptyArgs args;
  args.to = DeviceView<5>(to);
  args.from = DeviceView<5>(from);
  args.offsets = sequences.cu_seqlens;
  args.length = length;
  args.heads = to.size[2];
  args.channels = to.size[3];
  args.states = to.size[4];
  args.from_states = from.size[4];
  launch(copy_empty_kernel, {to.size[1] * to.size[2], kThreads}, stream, args);
}

}  // namespace ssm::cuda::chunk_scan
