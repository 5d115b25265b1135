// The step's token in shared memory: how it gets there, and how it becomes the factors of a tile.
//
// There are 18 small tensors, each with its own type and strides. A thread that read an element of
// each would spend more instructions on finding them than on S. So every thread runs the same code
// on one or two vectors, and its index says which tensor they are from.
#pragma once

#include "cuda/common/mamba3_formulas.cuh"
#include "cuda/mamba3_update/step_states.cuh"

namespace ssm::cuda::mamba3_update {

// The values are float32, and those that the call or the tile lacks are zero. A kernel of one rank
// serves SISO. `prepare` works in place:
//
//   B, C      become k and q
//   rate      becomes the new phase
//   x_weight  becomes the factor of k
//   z_weight  becomes the factor of the last k
//   y_weight  becomes the factor of the output, with the gate
template <int kRanks, typename Part>
class StagedToken {
  using Tile = typename Part::Tile;

 public:
  __device__ __forceinline__ float* of(Input input, unsigned rank = 0) {
    if (input < kXWeight) return at(2 * (input * kRanks + rank));
    if (input < kX) return at(kWeightRun + (input - kXWeight) * kRanks + rank);
    return input < kDt ? at(kXRun + input - kX) : at(kLastRun) + (input - kDt) * kVectorSize;
  }

  // This is D x x_weight.
  __device__ __forceinline__ float skip(unsigned rank, unsigned channel) const {
    return skips_[rank][channel];
  }

  // The whole block calls this. A negative slot reads as zero.
  __device__ __forceinline__ void load(const StepArgs& args, const Tile& tile, unsigned row,
                                       int64_t slot, unsigned head) {
    constexpr int kPassRuns = Part::kThreads / kRunVectors;
    constexpr int kPasses = kLastRun / kPassRuns + 1;
    GenericIo::Raw raw[kPasses];
    Input inputs[kPasses];
    int counts[kPasses];
    const auto each_run = [](auto body) {
#pragma unroll
      for (int i = 0; i < kPasses; ++i) {
        const unsigned run = threadIdx.x % Part::kThreads / kRunVectors + i * kPassRuns;
        if (run <= kLastRun) body(i, run);
      }
    };
    each_run([&](int i, unsigned run) {
      const Source source = source_of(run);
      const Input input = inputs[i] = source.input;
      const bool is_pool = (1u << kLastK | 1u << kLastX | 1u << kPhase) >> input & 1;
      const Place place = place_of(args, tile, source, is_pool ? slot : row,
                                   input <= kC ? args.group_heads.divide(head) : head);
      counts[i] = place.count;
      GenericIo::load(raw[i], place.at, args.inputs[input], place.count);
    });
    each_run([&](int i, unsigned run) {
      FloatVector v;
      GenericIo::widen(v, raw[i], args.inputs[inputs[i]], counts[i], /*flip=*/false);
      *reinterpret_cast<float4*>(staged(run, 0)) = {v[0], v[1], v[2], v[3]};
      *reinterpret_cast<float4*>(staged(run, 4)) = {v[4], v[5], v[6], v[7]};
    });
  }

  // Two warps take the pairs, and two others the channels.
  __device__ __forceinline__ void prepare(const StepArgs& args, const Tile& tile) {
    if (threadIdx.x >= 2 * kRunSize) return;
    const float dt = unclamped_dt(args.dt_transform, *of(kDt) + *of(kDtBias));
    const unsigned item = threadIdx.x % kRunSize;
    threadIdx.x < kRunSize ? prepare_pair(args, item, item < tile.turning_pairs.count, dt)
                           : prepare_channel(args, item, dt);
  }

  __device__ __forceinline__ float decay() const { return decay_; }

  // Stores the prepared token in the three small pools. Those by state and by pair are left out
  // unless `with_states` is set, and x unless `with_channels` is.
  __device__ __forceinline__ void store(const StepArgs& args, const Tile& tile, int64_t slot,
                                        unsigned head, bool with_states, bool with_channels) {
    const unsigned index = threadIdx.x / kRunVectors;
    const bool is_k = index < 2 * kRanks, is_x = index == 2 * kRanks;
    if (index > 2 * kRanks + 1 || !(is_x ? with_channels : with_states)) return;
    const Source source{is_k   ? kLastK
                        : is_x ? kLastX
                               : kPhase,
                        is_k ? index / 2 : 0, index % 2 == 1};
    const Place place = place_of(args, tile, source, slot, head);
    const unsigned run = is_k ? index : is_x ? kXRun : kXRun + kRate - kX;
    FloatVector values;
    load_floats(values, staged(run, 0), staged(run, 4));
    GenericIo::store(place.at, values, args.inputs[source.input], place.count, /*flip=*/false);
  }

 private:
  // The inputs lie in runs, in their own order. Eight threads move a run, a vector each. In the
  // last run, each vector is one of the inputs with a single value.
  static constexpr int kRunVectors = kRunSize / kVectorSize;
  static constexpr unsigned kWeightRun = 2 * (kXWeight - kB) * kRanks;
  static constexpr unsigned kXRun = kWeightRun + (kX - kXWeight) * kRanks;
  static constexpr unsigned kLastRun = kXRun + kDt - kX;
  static_assert(kB == 0 && kInputs - kDt <= kRunVectors);

  // This says what a thread's vector is a part of.
  struct Source {
    Input input;
    unsigned rank;
    bool is_high;
  };

  struct Place {
    char* at;
    int count;
  };

  __device__ __forceinline__ float* at(unsigned run) { return values_ + run * kRunSize; }
  static __device__ __forceinline__ unsigned own_vector() { return threadIdx.x % kRunVectors; }

  static __device__ __forceinline__ Source source_of(unsigned run) {
    const unsigned input = run < kWeightRun ? run / (2 * kRanks)
                           : run < kXRun    ? kXWeight + (run - kWeightRun) / kRanks
                           : run < kLastRun ? kX + run - kXRun
                                            : min(kDt + own_vector(), kInputs - 1);
    const unsigned rank = run < kWeightRun ? run / 2 : run < kXRun ? run : 0;
    return {static_cast<Input>(input), rank % kRanks, run % 2 == 1};
  }

  static __device__ __forceinline__ Place place_of(const StepArgs& args, const Tile& tile,
                                                   const Source& source, int64_t row,
                                                   unsigned head) {
    const auto run = source.input < kXWeight ? tile.states(source.is_high)
                     : source.input < kRate  ? tile.channels
                                             : tile.turning_pairs;
    const bool is_single = source.input >= kDt;
    const int within = own_vector() * kVectorSize;
    const InputView& view = args.inputs[source.input];
    const bool exists = (view.data != nullptr) & (row >= 0) & (source.rank < args.ranks);
    const int count = is_single ? 1 : max(min(run.count - within, kVectorSize), 0);
    return {view.at(run.first + within, row, head, source.rank), exists ? count : 0};
  }

  // Returns where the thread's vector of a run has its four values from `first` on.
  __device__ __forceinline__ float* staged(unsigned run, int first) {
    const unsigned within = own_vector() * kVectorSize + first;
    const unsigned in_row = run / 2 * kTileColumns + Part::staged(run % 2 * kRunSize + within);
    return values_ + (run < kWeightRun ? in_row : run * kRunSize + within);
  }

  __device__ __forceinline__ void prepare_pair(const StepArgs& args, unsigned pair, bool turns,
                                               float dt) {
    const float phase = wrapped_phase(fmaf(phase_speed(of(kRate)[pair]), dt, of(kPhase)[pair]));
    of(kRate)[pair] = phase;
    float sine, cosine;
    sincospif(phase * kInversePi, &sine, &cosine);
    const unsigned first = Part::staged(args.has_halves ? pair : 2 * pair);
    const unsigned second = Part::staged(args.has_halves ? pair + kRunSize : 2 * pair + 1);
    float2 pairs[2 * kRanks];
#pragma unroll
    for (int i = 0; i < 2 * kRanks; ++i) {
      const float *row = of(i % 2 ? kC : kB, i / 2), *bias = of(i % 2 ? kCBias : kBBias, i / 2);
      pairs[i] = {row[first] + bias[first], row[second] + bias[second]};
    }
#pragma unroll
    for (int i = 0; i < 2 * kRanks; ++i) {
      float* const row = of(i % 2 ? kC : kB, i / 2);
      const auto [a, b] = pairs[i];
      row[first] = turns ? fmaf(a, cosine, -b * sine) : a;
      row[second] = turns ? fmaf(a, sine, b * cosine) : b;
    }
  }

  __device__ __forceinline__ void prepare_channel(const StepArgs& args, unsigned channel,
                                                  float dt) {
    const float decay =
        ptx::exp2(decay_rate(args.A_form, args.A_floor, *of(kA)).log_decay(dt) * kLog2e);
    const float x = of(kX)[channel], z = of(kZ)[channel], trap = *of(kTrap);
    const float now = dt * sigmoid(trap) * x,
                late = decay * dt * sigmoid(-trap) * of(kLastX)[channel];
    const float skip = args.has_D ? *of(kD) * x : 0.0f;
    if (channel == 0) decay_ = decay;
#pragma unroll
    for (int rank = 0; rank < kRanks; ++rank) {
      float &x_weight = of(kXWeight, rank)[channel], &z_weight = of(kZWeight, rank)[channel],
            &y_weight = of(kYWeight, rank)[channel];
      const bool is_mimo = kRanks > 1 && args.has_x_weight;
      const float of_x = is_mimo ? x_weight : 1.0f, gate = silu(is_mimo ? z * z_weight : z);
      y_weight = (args.has_z ? gate : 1.0f) * (kRanks > 1 && args.has_y_weight ? y_weight : 1.0f);
      x_weight = now * of_x;
      z_weight = late * of_x;
      skips_[rank][channel] = skip * of_x;
    }
  }

  alignas(16) float values_[(kLastRun + 1) * kRunSize];
  float skips_[kRanks][kRunSize], decay_;
};

}  // namespace ssm::cuda::mamba3_update
