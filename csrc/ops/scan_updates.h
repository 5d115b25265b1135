// The scans of whole sequences on a pool. Unless the scan's kernels can work in the pool, the rows'
// states are read out before it and written back after it. Nothing is allocated once the pool has
// been written, so a call that throws leaves it as it was.
#pragma once

#include "ops/scan_arguments.h"
#include "ops/update_arguments.h"
#include "params/chunk_scan.h"
#include "params/selective_scan.h"

namespace ssm::ops {

struct SelectiveScanUpdate {
  using Params = selective_scan::ForwardParams;
  static constexpr const char* kName = "selective_scan_update";
  static constexpr const char* kOutName = "selective_scan_update.out";

  static selective_scan::Shape check(const Checker& check, const selective_scan::Inputs& in,
                                     const TensorView& state) {
    const selective_scan::Shape s = selective_scan::check(in, kName);
    check.rank("state", state, "(slots, dim, N)", 3);
    check.shape("state", state, "(slots, dim, N)", {state.size[0], s.dim, s.states});
    return s;
  }

  // A pool's transfers see all the channels as one head.
  static TensorView states_by_head(const TensorView& states) { return unsqueeze(states, 1); }
  static TensorView y_by_head(const TensorView& y) { return unsqueeze(transpose(y, 1, 2), 2); }
};

struct ChunkScanUpdate {
  using Params = chunk_scan::ForwardParams;
  static constexpr const char* kName = "chunk_scan_update";
  static constexpr const char* kOutName = "chunk_scan_update.out";

  static chunk_scan::Shape check(const Checker& check, const chunk_scan::Inputs& in,
                                 const TensorView& state) {
    const chunk_scan::Shape s = chunk_scan::check(in, kName);
    check.rank("state", state, "(slots, H, P, N)", 4);
    check.shape("state", state, "(slots, H, P, N)", {state.size[0], s.heads, s.head_dim, s.states});
    return s;
  }

  static TensorView states_by_head(const TensorView& states) { return states; }
  static TensorView y_by_head(const TensorView& y) { return y; }
};

// For a device whose scan cannot work in a pool.
struct CopiesStates {
  template <typename... Args>
  static bool run_in_pool(const Args&...) {
    return false;
  }
};

// `Device` runs the pool's transfers, and `ScanDevice` the scan.
template <typename Scan, typename Device, typename ScanDevice = Device>
class ScanUpdate {
 public:
  static void implement(torch::stable::detail::StableLibrary& library) {
    library.impl(Scan::kName, &boxed<false>);
    library.impl(Scan::kOutName, &boxed<true>);
  }

 private:
  template <bool kOut>
  static void boxed(StableIValue* values, uint64_t, uint64_t) {
    Stack stack(values);
    const auto state = stack.next<Tensor>();
    const RecurrenceArguments args(stack);
    const SlotArguments slot_args(stack);
    const auto cu_seqlens = stack.next<OptionalTensor>();
    const auto has_initial_state = stack.next<OptionalTensor>();
    Output<kOut> y(stack);

    const Call call(Scan::kName, args.x);
    typename Scan::Params params{};
    const TensorView pool = call.view_to_write("state", state);
    const Slots slots = slot_args.view(call, has_initial_state);
    args.view(call, params.in);
    const TensorView offsets = params.in.sequences.cu_seqlens = call.view("cu_seqlens", cu_seqlens);
    call.check().floating("state", pool);
    const auto s = params.shape = Scan::check(call.check(), params.in, pool);
    check_slots(call.check(), slots, pool, offsets.present() ? "sequences" : "batch", s.state_rows,
                kNoTokenAxis);
    Device::check_indices(call, params.in.sequences, s.length);
    Device::check_routes(call, slots, pool, s.state_rows);

    params.y = y.view(call, args.x);

    const Routes routes(slots, pool);
    const auto transfer = [&](const TensorView& states) {
      return pool::Transfer{Scan::states_by_head(pool), Scan::states_by_head(states), routes};
    };
    const auto write = [&](const TensorView& states) {
      Device::run(call, args.x,
                  pool::WriteParams{transfer(states), Scan::y_by_head(params.y), offsets});
    };
    TensorView rows = narrow(pool, 0, 0, s.state_rows);
    if (ScanDevice::run_in_pool(call, args.x, params, pool, routes)) {
      rows.data = nullptr;
      write(rows);
    } else {
      const Tensor initial = call.empty(rows.size, rows.rank, ScalarType::Float);
      const Tensor final = call.empty(rows.size, rows.rank, ScalarType::Float);
      params.in.initial_state = call.view("state", initial);
      params.final_state = call.view("state", final);
      Device::run(call, args.x, pool::ReadParams{transfer(params.in.initial_state)});
      ScanDevice::run(call, args.x, params);
      write(params.final_state);
    }
    y.give();
  }
};

}  // namespace ssm::ops
