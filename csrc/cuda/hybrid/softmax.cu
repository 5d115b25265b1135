// y = exp(x - max) / sum, and backward dx = y * (dy - sum(y * dy)).
//
// A team of threads takes one row: part of a warp for a short one, a block, or on Hopper a cluster
// of blocks. A thread holds a few octets in registers between summing and scaling them. It holds
// them as loaded, and widens them twice: the speed follows the bytes that are in flight. A row too
// wide for that has further turns, which are read again, last first, while L2 may still have them.
//
// Where contiguous rows are not whole, aligned octets, the few elements at their edges go to one
// thread each, so that the octets between them are.
#include <cooperative_groups.h>

#include "cuda/hybrid/rows.cuh"

namespace ssm::cuda::hybrid {
namespace {

constexpr int kMostThreads = 512, kLeastThreads = 128;
constexpr int kMostParts = 16, kPartThreads = 256;  // The blocks of a cluster, and their best size.

// A pass adds values into a total, joins totals, and finishes the values from the row's.
struct Forward {
  static constexpr int kInputs = 1;
  static constexpr float kFiller = -INFINITY;

  // The largest value, and the sum of the exponentials relative to it.
  static __device__ __forceinline__ float2 nothing() { return {-FLT_MAX, 0.0f}; }

  static __device__ __forceinline__ float relative(float x, float max) {
    return ptx::exp2((x - max) * kLog2e);
  }

  template <int kCount>
  static __device__ __forceinline__ void add(float2& total, const float (&v)[kInputs][kCount]) {
    float max = total.x, sum = 0.0f;
#pragma unroll
    for (int i = 0; i < kCount; ++i) max = fmaxf(max, v[0][i]);
#pragma unroll
    for (int i = 0; i < kCount; ++i) sum += relative(v[0][i], max);
    total = {max, fmaf(total.y, relative(total.x, max), sum)};
  }

  // Both orders give the same bits, so every lane of a team ends with one value.
  static __device__ __forceinline__ float2 join(float2 a, float2 b) {
    const float2 high = a.x < b.x ? b : a, low = a.x < b.x ? a : b;
    return {high.x, fmaf(low.y, relative(low.x, high.x), high.y)};
  }

  static __device__ __forceinline__ float2 close(float2 row) { return {row.x, 1.0f / row.y}; }

  template <int kCount>
  static __device__ __forceinline__ void finish(float (&v)[kInputs][kCount], float2 closed) {
#pragma unroll
    for (int i = 0; i < kCount; ++i) v[0][i] = relative(v[0][i], closed.x) * closed.y;
  }
};

struct Backward {
  static constexpr int kInputs = 2;
  static constexpr float kFiller = 0.0f;

  // Only the first of a total's numbers counts.
  static __device__ __forceinline__ float2 nothing() { return {}; }

  template <int kCount>
  static __device__ __forceinline__ void add(float2& total, const float (&v)[kInputs][kCount]) {
#pragma unroll
    for (int i = 0; i < kCount; ++i) total.x = fmaf(v[0][i], v[1][i], total.x);
  }

  static __device__ __forceinline__ float2 join(float2 a, float2 b) { return {a.x + b.x, 0.0f}; }

  static __device__ __forceinline__ float2 close(float2 row) { return row; }

  template <int kCount>
  static __device__ __forceinline__ void finish(float (&v)[kInputs][kCount], float2 closed) {
#pragma unroll
    for (int i = 0; i < kCount; ++i) v[0][i] *= v[1][i] - closed.x;
  }
};

// The octets of each input that a thread holds: 32 registers in all.
template <typename Pass>
__host__ __device__ constexpr int held_octets(bool packed) {
  return (packed ? 8 : 4) / Pass::kInputs;
}

struct SoftmaxArgs {
  RowCount count;
  int64_t width, last_turn;       // The latter is its first octet.
  int team_threads, block_teams;  // In one block.
  int part_shift;                 // The log2 of the blocks that share a row.
  Divisor by_threads;
  OctetTensor<3> result, inputs[2];
};

template <typename Pass>
__device__ __forceinline__ float2 join_team(float2 total, int threads) {
  const auto join_lanes = [&](int lanes) {
#pragma unroll
    for (int bit = 1; bit < kWarpSize; bit *= 2) {
      if (bit >= lanes) break;
      total = Pass::join(total, {__shfl_xor_sync(kAllLanes, total.x, bit),
                                 __shfl_xor_sync(kAllLanes, total.y, bit)});
    }
  };
  join_lanes(threads);
  if (threads <= kWarpSize) return total;
  constexpr int kMostWarps = kMostThreads / kWarpSize;
  __shared__ float2 of_warps[kMostWarps];
  if (threadIdx.x % kWarpSize == 0) of_warps[threadIdx.x / kWarpSize] = total;
  __syncthreads();
  const int warp = threadIdx.x % kMostWarps;
  total = warp * kWarpSize < threads ? of_warps[warp] : Pass::nothing();
  join_lanes(kMostWarps);
  return total;
}

// The blocks of a cluster. Each writes its total into all the others' shared memory.
class Parts {
 public:
  __device__ __forceinline__ explicit Parts(int shift)
      : count(1 << shift), own(blockIdx.x & (count - 1)) {
#if __CUDA_ARCH__ >= 900
    if (count > 1) __cluster_barrier_arrive_relaxed();
#endif
  }

  template <typename Pass>
  __device__ __forceinline__ float2 join(float2 total) const {
#if __CUDA_ARCH__ >= 900
    if (count == 1) return total;
    __shared__ float2 totals[kMostParts];
    __cluster_barrier_wait();  // Now they have all started.
    const auto cluster = cooperative_groups::this_cluster();
    if (threadIdx.x < count) *cluster.map_shared_rank(totals + own, threadIdx.x) = total;
    cluster.sync();
    total = totals[0];
    for (int part = 1; part < count; ++part) total = Pass::join(total, totals[part]);
#endif
    return total;
  }

  const int count, own;
};

// The compiler would rather keep the floats, which do not fit.
template <typename Raw>
__device__ __forceinline__ void forget_widening(Raw& raw) {
#pragma unroll
  for (uint32_t& word : reinterpret_cast<uint32_t (&)[sizeof(Raw) / 4]>(raw))
    word = ptx::opaque(word);
}

template <typename Io, typename Pass, bool kEdges, bool kTurns>
__global__ void __launch_bounds__(kMostThreads, 2)
    softmax_kernel(const __grid_constant__ SoftmaxArgs args) {
  constexpr int kInputs = Pass::kInputs, kHeld = held_octets<Pass>(Io::kPacked);
  const Parts parts(args.part_shift);
  unsigned team = threadIdx.x;
  const unsigned member = args.by_threads.take(team);
  int64_t outer = int64_t{blockIdx.x >> args.part_shift} * args.block_teams + team;
  const int64_t width = outer < args.count.rows ? args.width : 0, inner = args.count.take(outer);
  char *const result = args.result.at(0, outer, inner), *inputs[kInputs];
#pragma unroll
  for (int i = 0; i < kInputs; ++i) inputs[i] = args.inputs[i].at(0, outer, inner);
  const auto step = [](const OctetTensor<3>& tensor) {
    return Io::kPacked ? 2 : tensor.format.step;
  };

  // The octets lie between these two.
  const int head = kEdges ? -reinterpret_cast<uintptr_t>(result) % kVectorBytes >>
                                (step(args.result) == 2 ? 1 : 2)
                          : 0;
  const int64_t tail = kEdges ? head + ((width - head) & -kOctet) : width;

  const int part_octets = args.team_threads * kHeld;
  float2 total = Pass::nothing();
  const int64_t last_turn = kTurns ? args.last_turn : 0;
  for (int64_t turn = -last_turn; turn <= last_turn;
       turn += kTurns ? part_octets * parts.count : 1) {
    const int64_t first =
        head + (last_turn - abs(turn) + parts.own * part_octets + member) * kOctet;
    const int left =
        static_cast<int>(max(min(tail - first, int64_t{part_octets} * kOctet), int64_t{0}));
    const auto start = [&](int k) { return k * args.team_threads * kOctet; };
    const auto count = [&](int k) {
      return std::is_same_v<Io, AnyIo> ? octet_count(left - start(k))
             : start(k) < left         ? kOctet
                                       : 0;
    };
    const auto at = [&](char* row, const OctetTensor<3>& tensor, int k) {
      return row + first * step(tensor) + start(k) * step(tensor);
    };
    const int64_t edge = member < kOctet ? member : tail + member - kOctet;
    const bool has_edge = kEdges && turn == 0 && parts.own == 0 && width > 0 &&
                          (member < kOctet ? edge < head : edge < width);

    typename Io::Raw raw[kInputs][kHeld];
    Fetched raw_edge[kInputs];
#pragma unroll
    for (int i = 0; i < kInputs; ++i) {
      const OctetTensor<3>& from = args.inputs[i];
      if (kEdges)
        raw_edge[i] = Fetched::from(inputs[i] + edge * step(from), from.format.dtype, has_edge);
#pragma unroll
      for (int k = 0; k < kHeld; ++k)
        Io::load(raw[i][k], at(inputs[i], from, k), from.format, count(k));
    }
    const auto widen = [&](Octet(&values)[kInputs], int k) {
#pragma unroll
      for (int i = 0; i < kInputs; ++i) {
        Io::widen(values[i], raw[i][k], args.inputs[i].format, count(k), false);
#pragma unroll
        for (int j = 1; j < kOctet; ++j) values[i][j] = j < count(k) ? values[i][j] : Pass::kFiller;
      }
    };
    Octet values[kInputs];
    float at_edge[kInputs][1];
    if (turn <= 0) {
#pragma unroll
      for (int k = 0; k < kHeld; ++k) {
        if (count(k) == 0) break;
        widen(values, k);
        Pass::add(total, values);
      }
    }
    if (has_edge) {
#pragma unroll
      for (int i = 0; i < kInputs; ++i)
        at_edge[i][0] = raw_edge[i].widen(args.inputs[i].format.dtype);
      Pass::add(total, at_edge);
    }
    if (turn == 0) total = Pass::close(parts.join<Pass>(join_team<Pass>(total, args.team_threads)));
    if (turn < 0) continue;
    if (has_edge) {
      Pass::finish(at_edge, total);
      store_float(result, args.result.format.dtype, edge, at_edge[0][0]);
    }
#pragma unroll
    for (int k = 0; k < kHeld; ++k) {
      if (count(k) == 0) break;
#pragma unroll
      for (int i = 0; i < kInputs; ++i) forget_widening(raw[i][k]);
      widen(values, k);
      Pass::finish(values, total);
      Io::store(at(result, args.result, k), values[0], args.result.format, count(k), false);
    }
  }
}

// Whether the rows are contiguous, and start at the same place in 16 bytes in every tensor.
bool share_alignment(Views views) {
  const TensorView& first = **views.begin();
  return std::all_of(views.begin(), views.end(), [&](const TensorView* view) {
    const auto same = [&](int axis) {
      return first.size[axis] == 1 || (view->stride[axis] - first.stride[axis]) % kOctet == 0;
    };
    const auto apart =
        reinterpret_cast<uintptr_t>(view->data) - reinterpret_cast<uintptr_t>(first.data);
    return view->dtype == first.dtype && view->stride[2] == 1 && apart % kVectorBytes == 0 &&
           same(0) && same(1);
  });
}

// `views` has the result, and then the inputs.
template <typename Pass>
void run_pass(Views views, StreamHandle stream) {
  const TensorView& result = **views.begin();
  const int64_t width = result.size[2];
  if (width == 0) return;
  const bool alike = width >= 2 * kOctet * kOctet && share_alignment(views);
  const bool edges = alike && !has_whole_octets(result);
  const int most_parts = current_device().hopper ? kMostParts : 1;
  const int64_t octets = ceil_div(width, kOctet);
  bool packed = edges && result.dtype != DType::kFloat32, whole = false;
  with_policy(views, [&](auto io) {
    packed |= decltype(io)::kPacked;
    whole = !std::is_same_v<decltype(io), AnyIo>;
  });
  packed &= octets <= most_parts * kMostThreads * held_octets<Pass>(true);  // They have no turns.
  const int held = held_octets<Pass>(packed);
  const int64_t wanted = ceil_div(octets, held);  // Threads, for one turn.
  const int parts = std::min(
      wanted > kPortableCluster * kMostThreads ? kMostParts : kPortableCluster, most_parts);
  const int part_shift =
      wanted > kMostThreads ? lane_shift_for(ceil_div(wanted, kPartThreads), parts) : 0;
  const int64_t turns = ceil_div(wanted, kMostThreads << part_shift);
  // A team's load covers a whole cache line, if the row has two.
  int threads = edges ? 2 * kOctet : 1 << lane_shift_for(octets / 2, 8);
  while (threads * turns << part_shift < wanted) threads += std::min(threads, kWarpSize);
  const int teams = threads <= kWarpSize ? kLeastThreads / threads : 1;
  SoftmaxArgs args{RowCount(result.size[0], result.size[1]),
                   width,
                   (turns - 1) * threads * held << part_shift,
                   threads,
                   teams,
                   part_shift,
                   Divisor(threads)};
  args.result = OctetTensor<3>(result);
  for (int i = 0; i < Pass::kInputs; ++i) args.inputs[i] = OctetTensor<3>(*views.begin()[1 + i]);
  const auto start = [&](void (*kernel)(SoftmaxArgs)) {
    const LaunchShape shape{ceil_div(args.count.rows, teams) << part_shift, threads * teams};
    launch_in_clusters(kernel, shape, 1 << part_shift, stream, args);
  };
  if (packed) {
    if (result.dtype == DType::kFloat16) {
      return start(edges ? softmax_kernel<Float16Io, Pass, true, false>
                         : softmax_kernel<Float16Io, Pass, false, false>);
    }
    return start(edges ? softmax_kernel<BFloat16Io, Pass, true, false>
                       : softmax_kernel<BFloat16Io, Pass, false, false>);
  }
  const auto general = softmax_kernel<AnyIo, Pass, false, true>;
  if (turns > 1) return start(alike ? softmax_kernel<WholeIo, Pass, true, true> : general);
  if (edges) return start(softmax_kernel<WholeIo, Pass, true, false>);
  start(whole ? softmax_kernel<WholeIo, Pass, false, false> : general);
}

}  // namespace

void run(const SoftmaxParams& p, void*, StreamHandle stream) {
  run_pass<Forward>({&p.y, &p.x}, stream);
}

void run(const SoftmaxBackwardParams& p, void*, StreamHandle stream) {
  run_pass<Backward>({&p.grad_x, &p.y, &p.grad_y}, stream);
}

}  // namespace ssm::cuda::hybrid
