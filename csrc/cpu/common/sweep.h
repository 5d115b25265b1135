// The skeleton of the recurrences that have one number of state for each channel. A vector lane is
// a channel, and time is walked in order, so no result depends on the division into tasks.
//
// A model has a type Carried, which one vector of channels keeps from run to run, and
//   Carried start(channels)
//   void advance(channels, run, carried)
//   void finish(channels, carried)
#pragma once

#include "cpu/common/channels.h"
#include "cpu/common/parallel.h"
#include "cpu/common/sweep_plan.h"

namespace ssm::cpu::SSM_CPU_ISA {

template <typename T>
using RunValues = T[SweepPlan::kMostRunSteps + 1];

// Whether the state is zero before this run.
inline bool restarts(const Run& run, bool reverse) {
  return run.entry(reverse).is_boundary && run.entry(reverse).row == kNoRow;
}

template <typename Model>
void sweep(const Model& model, const StepShape& s, const Sequences& sequences, bool descending,
           const SweepPlan& plan) {
  const int64_t strips = ceil_div(s.dim, plan.strip_channels);
  parallel_tasks(s.batch * strips, plan.threads, [&](int64_t task, int) {
    const int64_t batch = task / strips, begin = task % strips * plan.strip_channels;
    const int64_t end = std::min(begin + plan.strip_channels, s.dim);
    typename Model::Carried carried[SweepPlan::kMostChannels / kLanes];
    const auto each_vector = [&](auto body) SSM_ALWAYS {
      auto* own = carried;
      for (int64_t first = begin; first < end; first += kLanes) {
        body(Channels{batch, first, lanes_of(end - first), descending ? -plan.ahead : plan.ahead},
             *own++);
      }
    };
    each_vector([&](const Channels& channels, auto& own) { own = model.start(channels); });
    RunCutter(sequences, batch, s.length, plan.run_steps).for_each(descending, [&](const Run& run) {
      each_vector([&](const Channels& channels, auto& own)
                      SSM_ALWAYS { model.advance(channels, run, own); });
    });
    each_vector([&](const Channels& channels, auto& own) { model.finish(channels, own); });
  });
}

// A sum over time, which keeps what each addition rounds away.
template <typename T>
struct LongSum {
  T total, excess;

  SSM_INLINE void add(T term) {
    const T corrected = term - excess, sum = total + corrected;
    excess = (sum - total) - corrected;
    total = sum;
  }
};

// to = the sum over the batch of `rows`, which is (batch, dim).
inline void sum_rows(const TensorView& to, const TensorView& rows) {
  if (!rows.present()) return;
  for (int64_t first = 0; first < rows.size[1]; first += kLanes) {
    Channels channels{0, first, lanes_of(rows.size[1] - first)};
    LongSum<ComplexVec> sum{};
    for (; channels.batch < rows.size[0]; ++channels.batch)
      sum.add(channels.load<ComplexVec>(rows));
    channels.store(sum.total, to);
  }
}

}  // namespace ssm::cpu::SSM_CPU_ISA
