// Takes a scan's task through one batch row, in place on a pool. Tasks have channels of their own,
// and no row writes a slot that another uses, so nothing needs a copy.
#pragma once

#include "cpu/common/sequences.h"
#include "params/pool.h"

namespace ssm::cpu::SSM_CPU_ISA {

static_assert(kNoRow == SlotMapping::kNone);

// The task's initial and final states must both be the pool. It has these members:
//
//   scan(run)            scans a run, whose rows are slots here
//   fill(run, value)     gives the run this output
//   load_states(slot)    replaces the states that it holds
//   store_states(slot)
template <typename Task>
void update_pool(Task& task, const SlotMapping& mapping, int tile_steps, TileOrigin origin) {
  const Sequences& sequences = task.in.sequences;
  const int64_t length = task.shape.length;
  const auto initial_slot = [&](int64_t row, int64_t source) {
    return mapping.resumes(row) ? source : kNoRow;
  };

  for_each_empty_sequence(sequences, task.batch, length, [&](int64_t row) {
    const int64_t source = mapping.source(row);
    if (source < 0 || initial_slot(row, source) == mapping.target(row, source)) return;
    task.load_states(initial_slot(row, source));
    task.store_states(mapping.target(row, source));
  });

  RunCutter(sequences, task.batch, length, tile_steps, origin).for_each(false, [&](Run run) {
    const int64_t row = run.first_row;
    if (row == kNoRow) return task.scan(run);
    const int64_t source = mapping.source(row);
    if (source < 0) return task.fill(run, SlotMapping::filler(source));
    run.first_row = initial_slot(row, source);
    run.last_row = mapping.target(row, source);

    const int64_t done = run.begin - steps_of_row(sequences.cu_seqlens, row, length).begin;
    const int64_t until_checkpoint = mapping.checkpoint_offset(row) - done;
    if (until_checkpoint <= 0 || until_checkpoint > run.steps) return task.scan(run);
    Run rest = run;
    run.steps = static_cast<int>(until_checkpoint);
    rest.begin += run.steps;
    rest.steps -= run.steps;
    rest.has_first = false;
    run.has_last &= rest.steps == 0;
    task.scan(run);
    task.store_states(mapping.checkpoint(row));
    if (rest.steps > 0) task.scan(rest);
  });
}

}  // namespace ssm::cpu::SSM_CPU_ISA
