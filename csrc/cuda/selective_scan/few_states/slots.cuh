// Keeps a warp's share of a pass in shared memory, and stores its results from there.
//
// Stores that fill only part of a sector are slow. A warp therefore regroups its results, so that
// neighbouring lanes store neighbouring quads, or neighbouring steps.
#pragma once

#include "cuda/selective_scan/few_states/loads.cuh"

namespace ssm::cuda::selective_scan::few_states {

// Slots holds a float for each of a warp's slots. Its rows are padded, so that neither a store's
// nor a vector's reads meet a bank conflict. Slot 0 must be aligned to 16 bytes.
struct Slots {
  static __host__ __device__ constexpr unsigned index(unsigned slot) {
    return slot + slot / kWarpSize * kQuad;
  }

  float value[kSlots + kSlots / kWarpSize * kQuad];

  // These two move kCount values, from slot `first` on.
  template <int kCount = kVectorSize>
  __device__ __forceinline__ void read(float* out, int first = 0) const {
    if constexpr (kCount == 1) *out = value[index(first)];
#pragma unroll
    for (int i = 0; i < kCount / kQuad; ++i) {
      unpack(out + i * kQuad, reinterpret_cast<const float4*>(value + index(first))[i]);
    }
  }

  template <int kCount = kVectorSize>
  __device__ __forceinline__ void write(const float* in, int first = 0) {
    if constexpr (kCount == 1) value[index(first)] = *in;
#pragma unroll
    for (int i = 0; i < kCount / kQuad; ++i) {
      ptx::store_shared(reinterpret_cast<float4*>(value + index(first)) + i, pack(in + i * kQuad));
    }
  }
};

// Returns a struct of Slots, displaced so that `slot` is the first of each.
template <typename T>
__device__ __forceinline__ T* from_slot(T* slots, unsigned slot) {
  return ptx::pinned_shared(
      reinterpret_cast<T*>(reinterpret_cast<float*>(slots) + Slots::index(slot)));
}

// Returns the address of the block's first channel. The kernels keep these in shared memory, since
// the compiler would otherwise work them out in every pass.
__device__ __forceinline__ char* block_start(const TiledView& tensor, const Block& block) {
  return tensor.bytes() + block.batch * tensor.stride[kBatchAxis] +
         block.first_channel * tensor.stride[kChannelAxis];
}

struct InputStarts {
  const char *x, *dt, *z, *bc[2];

  __device__ __forceinline__ void find(const ScanArgs& args, const Extras& extras,
                                       const Block& block) {
    x = block_start(args.x, block);
    dt = block_start(args.dt, block);
    z = block_start(args.z, block);
    bc[kB] = extras.bc[kB].address(block.batch, block.group, 0, 0);
    bc[kC] = extras.bc[kC].address(block.batch, block.group, 0, 0);
  }
};

// Stages one state's B and C for a window. All the threads call it.
__device__ __forceinline__ void stage_bc(Slots (&to)[2], const ScanArgs& args, const Extras& extras,
                                         const InputStarts& starts, const Window& window,
                                         unsigned state) {
  constexpr int kRounds = kSlots / kThreads;
  Fetched fetched[kRounds][2];
#pragma unroll
  for (int round = 0; round < kRounds; ++round) {
    const int position = window.first + round * kThreads + threadIdx.x;
#pragma unroll
    for (int which = 0; which < 2; ++which) {
      const auto& view = extras.bc[which];
      const unsigned step = step_at(args, position);
      fetched[round][which] = Fetched::from(starts.bc[which] + view.offset(0, 0, state, step),
                                            view.dtype, extras.has(position));
    }
  }
#pragma unroll
  for (int round = 0; round < kRounds; ++round) {
#pragma unroll
    for (int which = 0; which < 2; ++which) {
      to[which].value[Slots::index(round * kThreads + threadIdx.x)] =
          extras.bc[which].widen(fetched[round][which]);
    }
  }
}

// A lane stores kAccess steps in each of kCount rounds.
template <int kAccess>
class Stores {
 public:
  static constexpr int kCount = kVectorSize / kAccess;
  static constexpr int kRoundSlots = kWarpSize * kAccess;

  // A Place has what the tensors of one pass share.
  struct Place {
    int offset;       // It counts the elements from the block's first channel to the pass's.
    unsigned exists;  // It has a bit for each round that has real steps of a real channel.
  };

  __device__ __forceinline__ Stores(const ScanArgs& args, const Extras& extras,
                                    const Window& window)
      : channel_stride_(extras.channel_stride), shift_(window.shift) {
    const int first = threadIdx.x / kWarpSize * kSlots + first_slot();
    unsigned real = 0;
#pragma unroll
    for (int i = 0; i < kCount; ++i) {
      const int slot = first + i * kRoundSlots, position = window.position(slot);
      offsets_[i] = ptx::pinned(window.channel(slot) * channel_stride_ + step_at(args, position));
      real |= unsigned{extras.has(position)} << i;
    }
    real_ = ptx::pinned(real);
    rounding_ = ptx::pinned(kRoundSlots - 1 - first);
  }

  // The Slots that `store` takes start at this slot.
  static __device__ __forceinline__ unsigned first_slot() {
    return threadIdx.x % kWarpSize * kAccess;
  }

  __device__ __forceinline__ Place place(const Block& block, int pass) const {
    const unsigned slots = max(((block.channels - pass) << shift_) + rounding_, 0);
    return {pass * channel_stride_, real_ & ((1u << min(slots / kRoundSlots, 8u)) - 1)};
  }

  __device__ __forceinline__ void store(char* start, DType dtype, const Slots& from,
                                        Place at) const {
    float values[kCount][kAccess];
#pragma unroll
    for (int i = 0; i < kCount; ++i) from.read<kAccess>(values[i], i * kRoundSlots);
    with_fragment<kAccess>(dtype, [&](auto fragment) {
      char* pass_start = ptx::opaque(start + int64_t{at.offset} * fragment.kElementBytes);
#pragma unroll
      for (int i = 0; i < kCount; ++i) {
        char* to = pass_start + int64_t{offsets_[i]} * fragment.kElementBytes;
        fragment.store(to, values[i], at.exists >> i & 1);
      }
    });
  }

 private:
  int channel_stride_, shift_;
  int offsets_[kCount];  // They count elements from step 0 of the pass's first channel.
  unsigned real_;        // It has a bit for each round that is not padding.
  int rounding_;         // It turns a number of the block's slots into one of the lane's rounds.
};

// WindowLane is a lane's share of one window, in either pass. Shared has InputStarts, and arrays of
// channels, of each warp's Slots and of each state's.
template <typename V, typename Shared>
struct WindowLane {
  const ScanArgs& args;
  const Extras& extras;
  Shared& shared;
  const Stores<V::kAccess> stores;
  const RowGroup row;
  const Loads<V> loads;
  const Checkpoints checkpoints;
  // These start at the lane's first store, at its vector, and at its steps of the window.
  typename Shared::Warp &stored, &slots;
  const typename Shared::State* states;
  typename Shared::Channel* channels;  // The first is the row group's in the block's first pass.
  Raw raw_x = {}, raw_dt = {}, raw_z = {};

  template <typename Base>
  __device__ __forceinline__ WindowLane(const Args<Base>& args, const Block& block,
                                        const Window& window, Shared& shared)
      : args(args),
        extras(args.extras),
        shared(shared),
        stores(args, extras, window),
        row(extras, window),
        loads(args, extras, window, row),
        checkpoints(args, block, window, row),
        stored(*from_slot(shared.warps + threadIdx.x / kWarpSize, stores.first_slot())),
        slots(*from_slot(shared.warps + threadIdx.x / kWarpSize,
                         threadIdx.x % kWarpSize * kVectorSize)),
        states(from_slot(shared.states, row.lane * kVectorSize)),
        channels(ptx::pinned_shared(shared.channels + row.channel)) {}

  __device__ __forceinline__ void load_inputs(typename Loads<V>::Place place) {
    loads.load(raw_dt, shared.inputs.dt, V::input_type(args.dt), place);
    loads.load(raw_x, shared.inputs.x, V::input_type(args.x), place);
    if (V::is_gated(args)) loads.load(raw_z, shared.inputs.z, args.z.dtype, place);
  }

  // z waits in the lane's slots, which saves its registers.
  __device__ __forceinline__ void take_inputs(FloatVector& x, FloatVector& dt) const {
    loads.widen(dt, raw_dt, V::input_type(args.dt));
    loads.widen(x, raw_x, V::input_type(args.x));
    if (!V::is_gated(args)) return;
    FloatVector z;
    loads.widen(z, raw_z, args.z.dtype);
    slots.z.write(z);
  }

  // The whole block calls it, and meets at its end.
  __device__ __forceinline__ void stage_states(const Window& window) const {
#pragma unroll 1
    for (int s = 0; s < V::states(args); ++s) {
      stage_bc(shared.states[s].bc, args, extras, shared.inputs, window, s);
    }
    __syncthreads();
  }
};

}  // namespace ssm::cuda::selective_scan::few_states
