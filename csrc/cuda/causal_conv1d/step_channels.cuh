// The two ways in which a thread of the update holds its channels. Both have these members:
//
//   fetch_filters, fetch_input, fetch_state   start loads
//   receive                                   waits for the filters and the state
//   convolve, fill                            store an output
//   store_entry, store_state                  write a slot
//
// An Entry is the channels' input at one step. A Window is the last four, the oldest first.
#pragma once

#include "cuda/causal_conv1d/filter.cuh"

namespace ssm::cuda::causal_conv1d {

// A step has the taps that the width gives it.
struct TapsOfWidth {
  int width;

  __device__ __forceinline__ bool has(int, int tap) const { return tap == 0 || tap < width; }
};

// A row reads `count` entries of a slot, from `first` on. They become the newest of its window.
struct History {
  int64_t slot;
  int first, count;
  bool has_tokens;  // If so, the oldest of four entries is never used.
};

// This serves any types and strides.
class OneChannel {
 public:
  static constexpr int kCount = 1;
  using Args = ForwardArgs;
  using Input = Fetched;
  using Entry = float;
  using Window = Entry[kTaps];

  __device__ __forceinline__ OneChannel(const ForwardArgs& args, int64_t channel)
      : args_(args), channel_(channel) {}

  __device__ __forceinline__ bool exists() const { return channel_ < args_.shape.dim; }

  __device__ __forceinline__ void fetch_filters() {
#pragma unroll
    for (int i = 0; i <= kTaps; ++i) filter_bits_[i] = Filter::fetch(args_, channel_, i);
  }

  __device__ __forceinline__ Input fetch_input(int64_t batch, int64_t step, bool wanted) const {
    return args_.x.fetch(wanted && exists(), batch, channel_, step);
  }

  __device__ __forceinline__ void fetch_state(const History& history, bool wanted) {
#pragma unroll
    for (int i = 0; i < kTaps; ++i) {
      const int entry = i - kTaps + history.count;
      state_[i] = args_.state.fetch(wanted && exists() && entry >= 0, history.slot, channel_,
                                    history.first + entry);
    }
  }

  __device__ __forceinline__ void receive(Window& window) {
#pragma unroll
    for (int i = 0; i <= kTaps; ++i) filter_.value[i] = Filter::widen(args_, filter_bits_[i], i);
#pragma unroll
    for (int i = 0; i < kTaps; ++i) window[i] = args_.state.widen(state_[i]);
  }

  __device__ __forceinline__ Entry entry_of(Input input) const { return args_.x.widen(input); }

  __device__ __forceinline__ void convolve(const Window& window, int64_t batch,
                                           int64_t step) const {
    const TapsOfWidth taps{static_cast<int>(args_.shape.width)};
    fill(args_.activate(filter_.sum(taps, 0, [&](int tap) { return window[kHalo - tap]; })), batch,
         step);
  }

  __device__ __forceinline__ void fill(float value, int64_t batch, int64_t step) const {
    args_.y.store(value, batch, channel_, step);
  }

  __device__ __forceinline__ void store_entry(Entry value, int64_t slot, int64_t entry) const {
    if (entry >= 0) args_.state.store(value, slot, channel_, entry);
  }

  __device__ __forceinline__ void store_state(const Window& window, int64_t slot) const {
#pragma unroll
    for (int i = 0; i < kTaps; ++i) store_entry(window[i], slot, i - kTaps + args_.shape.kept);
  }

 private:
  const ForwardArgs& args_;
  int64_t channel_;
  Fetched filter_bits_[kTaps + 1], state_[kTaps];
  Filter filter_;
};

// The last kEntries of these vectors hold so many values of each of their channels. This reorders
// them from channel by channel to one vector for each entry, or back.
template <int kEntries, bool kToEntries, DType kType, int kChannels>
__device__ __forceinline__ void regroup_last(Vector<kType, kChannels> (&vectors)[kTaps]) {
  using Own = Vector<kType, kChannels>;
  constexpr int kWords = kEntries * Own::kWords;
  const auto word = [&](int i) -> uint32_t& {
    return vectors[kTaps - kEntries + i / Own::kWords].words[i % Own::kWords];
  };
  const auto origin = [](int i) {
    return kToEntries ? i % kChannels * kEntries + i / kChannels
                      : i % kEntries * kChannels + i / kEntries;
  };
  uint32_t words[kWords];
#pragma unroll
  for (int i = 0; i < kWords; ++i) {
    if constexpr (Own::kWide) {
      words[i] = word(origin(i));
    } else {
      const int low = origin(2 * i), high = origin(2 * i + 1);
      words[i] =
          __byte_perm(word(low / 2), word(high / 2), 0x5410 + low % 2 * 0x22 + high % 2 * 0x2200);
    }
  }
#pragma unroll
  for (int i = 0; i < kWords; ++i) word(i) = words[i];
}

template <bool kToEntries, typename Vectors>
__device__ __forceinline__ void regroup(Vectors& vectors, int entries) {
  if (entries == 4) return regroup_last<4, kToEntries>(vectors);
  if (entries == 3) return regroup_last<3, kToEntries>(vectors);
  if (entries == 2) return regroup_last<2, kToEntries>(vectors);
}

// VectorChannels takes the tensors in this form, whose strides are in bytes. Its kernels are so
// short that wider arithmetic on addresses would show.
struct VectorTensors {
  struct Steps {
    char* data;
    unsigned batch_bytes, step_bytes;

    __device__ __forceinline__ char* at(unsigned batch, unsigned step) const {
      return data + uint64_t{batch} * batch_bytes + uint64_t{step} * step_bytes;
    }
  };

  Steps x, y;
  char *state, *weight, *bias;
  int64_t slot_bytes;
  int channel_bytes, entry_bytes;  // In a contiguous slot, a thread's vectors count as its entries.
  int dim, width, kept;
  bool has_contiguous_slots, silu;

  explicit VectorTensors(const ForwardArgs& args) {
    const int64_t bytes = element_bytes(args.x.dtype);
    const auto steps = [&](const DeviceView<3>& view) {
      return Steps{view.bytes(), static_cast<unsigned>(view.stride[0] * bytes),
                   static_cast<unsigned>(view.stride[2] * bytes)};
    };
    x = steps(args.x);
    y = steps(args.y);
    state = args.state.bytes();
    weight = args.weight.bytes();
    bias = args.bias.bytes();
    has_contiguous_slots = args.state.stride[1] != 1;
    slot_bytes = args.state.stride[0] * bytes;
    channel_bytes = static_cast<int>(args.state.stride[1] * bytes);
    entry_bytes =
        has_contiguous_slots ? kAccessBytes : static_cast<int>(args.state.stride[2] * bytes);
    dim = static_cast<int>(args.shape.dim);
    width = static_cast<int>(args.shape.width);
    kept = static_cast<int>(args.shape.kept);
    silu = args.silu;
  }
};

// This has 16 bytes of adjacent channels. The pool has the type of x, so an input passes through
// as it is. Either its channels are contiguous, or whole slots are, like the weights. A thread's
// part of such a tensor is a few adjacent vectors, which it regroups in its registers.
template <DType kType, DType kFilterType>
class VectorChannels {
 public:
  static constexpr int kCount = kType == DType::kFloat32 ? 4 : 8;
  using Args = VectorTensors;
  using Entry = Vector<kType, kCount>;
  using Input = Entry;
  using Window = Entry[kTaps];

  __device__ __forceinline__ VectorChannels(const VectorTensors& args, int64_t channel)
      : args_(args), channel_(static_cast<unsigned>(channel)) {}

  __device__ __forceinline__ bool exists() const { return channel_ < args_.dim; }

  __device__ __forceinline__ void fetch_filters() {
    const char* end =
        ptx::opaque(args_.weight + (channel_ + kCount) * args_.width * Tap::kElementBytes);
#pragma unroll
    for (int i = 0; i < kTaps; ++i)
      taps_[i].load_ahead(end - (kTaps - i) * Tap::kBytes, exists() & (kTaps - i <= args_.width));
    bias_.load_ahead(args_.bias + channel_ * Tap::kElementBytes,
                     exists() & (args_.bias != nullptr));
  }

  __device__ __forceinline__ Input fetch_input(unsigned batch, unsigned step, bool wanted) const {
    Input input;
    input.load_ahead(ptx::opaque(at(args_.x, batch, step)), wanted & exists());
    return input;
  }

  __device__ __forceinline__ void fetch_state(const History& history, bool wanted) {
    const int most = history.has_tokens && !args_.has_contiguous_slots ? kHalo : kTaps;
    const int count = wanted & exists() ? min(history.count, most) : 0;
    const char* entry = in_slot(history.slot, history.first + history.count - kTaps);
#pragma unroll
    for (int i = 0; i < kTaps; ++i, entry += args_.entry_bytes)
      state_[i].load_ahead(ptx::opaque(entry), kTaps - i <= count);
  }

  __device__ __forceinline__ void receive(Window& window) {
    regroup<true>(taps_, args_.width);
#pragma unroll
    for (int i = 0; i < kTaps; ++i) window[i] = state_[i];
    if (args_.has_contiguous_slots) regroup<true>(window, args_.kept);
  }

  __device__ __forceinline__ Entry entry_of(const Input& input) const { return input; }

  __device__ __forceinline__ void convolve(const Window& window, unsigned batch, unsigned step) {
    // Otherwise the filters would be widened before a loop over tokens, into twice the registers.
#pragma unroll
    for (Tap& tap : taps_) tap.hide_from_compiler();
    float y[kCount];
#pragma unroll
    for (int c = 0; c < kCount; ++c) {
      const Filter filter{{taps_[3][c], taps_[2][c], taps_[1][c], taps_[0][c], bias_[c]}};
      y[c] =
          filter.sum(TapsOfWidth{args_.width}, 0, [&](int tap) { return window[kHalo - tap][c]; });
      if (args_.silu) y[c] = silu(y[c]);
    }
    Entry::store(at(args_.y, batch, step), y);
  }

  __device__ __forceinline__ void fill(float value, unsigned batch, unsigned step) const {
    float y[kCount];
#pragma unroll
    for (float& each : y) each = value;
    Entry::store(at(args_.y, batch, step), y);
  }

  __device__ __forceinline__ void store_entry(const Entry& value, int64_t slot, int entry) const {
    store(in_slot(slot, entry), value, entry >= 0);
  }

  __device__ __forceinline__ void store_state(const Window& window, int64_t slot) const {
    const auto store_all = [&](const Window& vectors) {
      char* entry = in_slot(slot, args_.kept - kTaps);
#pragma unroll
      for (int i = 0; i < kTaps; ++i, entry += args_.entry_bytes)
        store(entry, vectors[i], kTaps - i <= args_.kept);
    };
    if (!args_.has_contiguous_slots) return store_all(window);
    Window regrouped = {window[0], window[1], window[2], window[3]};
    regroup<false>(regrouped, args_.kept);
    store_all(regrouped);
  }

 private:
  using Tap = Vector<kFilterType, kCount>;

  static __device__ __forceinline__ void store(char* to, const Entry& value, bool wanted) {
    const uint32_t* w = value.words;
    ptx::store_if(reinterpret_cast<uint4*>(to), {w[0], w[1], w[2], w[3]}, wanted);
  }

  __device__ __forceinline__ char* at(const VectorTensors::Steps& steps, unsigned batch,
                                      unsigned step) const {
    return steps.at(batch, step) + channel_ * Entry::kElementBytes;
  }

  __device__ __forceinline__ char* in_slot(int64_t slot, int entry) const {
    return args_.state + slot * args_.slot_bytes + channel_ * args_.channel_bytes +
           int64_t{entry} * args_.entry_bytes;
  }

  const VectorTensors& args_;
  unsigned channel_;
  Tap taps_[kTaps], bias_;
  Entry state_[kTaps];
};

}  // namespace ssm::cuda::causal_conv1d
