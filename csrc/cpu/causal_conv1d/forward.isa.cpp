// The forward pass, and the update of a pool.
#include "cpu/causal_conv1d/task.h"

namespace ssm::cpu::SSM_CPU_ISA {
namespace {

using namespace conv;

void write_outputs(const Task& task, const TensorView& y, int64_t batch, int64_t begin, int count,
                   int v) {
  const Vec *oldest = task.slide(batch, begin, count, v), *filter = task.filter(v);
  const bool has_silu = task.in.silu;
  Vec out[kRunSteps];
  PrefetchQueue::Cursor cursor = task.prefetches.cursor;
  with_width(task.shape.width, [&](auto width) {
    for (int t = 0; t < count; ++t) {
      // A step has a line of x and one of y to prefetch.
      cursor.step();
      cursor.step();
      const Vec sum = convolve(filter, oldest + t, width);
      out[t] = has_silu ? silu(sum) : sum;
    }
  });
  task.prefetches.cursor = cursor;
  task.steps(y, batch, begin, count, v).store(out, task.in.reverse);
}

void convolve_row(const causal_conv1d::ForwardParams& p, const Task& task) {
  task.pass_through_empty(p.in.state, p.final_state);
  RunCutter(p.in.sequences, task.row, p.shape.length, kRunSteps)
      .for_each(p.in.reverse, [&](Run run) {
        task.queue_prefetches(task.row, run.begin, {&p.in.x, &p.y});
        const Edge entry = run.entry(p.in.reverse), exit = run.exit(p.in.reverse);
        for (int v = 0; v < task.vectors; ++v) {
          if (entry.is_boundary) task.state(p.in.state, entry.row, v).load(task.past_inputs(v));
          write_outputs(task, p.y, task.row, run.begin, run.steps, v);
          if (exit.is_boundary) task.state(p.final_state, exit.row, v).store(task.past_inputs(v));
        }
      });
}

void fill_outputs(const Task& task, const TensorView& y, const StepRange& range, float value) {
  const Vec filler = splat(value);
  for (int v = 0; v < task.vectors; ++v) {
    task.steps(y, range.batch, range.begin, range.length, v).store_every(0, &filler);
  }
}

// Writes a sequence's outputs. After each run it calls keep(steps before the run, its steps, v),
// while the task's window still holds the run's inputs.
template <typename Keep>
void convolve_sequence(const Task& task, const TensorView& y, const StepRange& range, Keep keep) {
  for (int64_t done = 0; done < range.length; done += kRunSteps) {
    const int count = static_cast<int>(std::min<int64_t>(kRunSteps, range.length - done));
    task.queue_prefetches(range.batch, range.begin + done, {&task.in.x, &y});
    for (int v = 0; v < task.vectors; ++v) {
      write_outputs(task, y, range.batch, range.begin + done, count, v);
      keep(done, count, v);
    }
  }
}

void update_slots(const causal_conv1d::UpdateParams& p, const Task& task, const StepRange& range,
                  int64_t source) {
  const SlotMapping& mapping = p.mapping;
  const auto state = [&](int64_t slot, int v) { return task.state(p.in.state, slot, v); };
  const int64_t checkpoint = mapping.checkpoint_offset(task.row);
  for (int v = 0; v < task.vectors; ++v)
    state(mapping.resumes(task.row) ? source : kNoRow, v).load(task.past_inputs(v));
  convolve_sequence(task, p.y, range, [&](int64_t done, int count, int v) {
    for (int t = 0; t < count && mapping.per_token(); ++t)
      state(mapping.target(task.row, source, done + t), v).store(task.window + t + 1);
    if (checkpoint > done && checkpoint <= done + count)
      state(mapping.checkpoint(task.row), v).store(task.window + (checkpoint - done));
  });
  for (int v = 0; v < task.vectors && !mapping.per_token(); ++v)
    state(mapping.target(task.row, source), v).store(task.past_inputs(v));
}

void slide_window(const causal_conv1d::UpdateParams& p, const Task& task, const StepRange& range,
                  int64_t slot) {
  if (range.length == 0) return;
  const int64_t kept = p.shape.kept, history = p.shape.width - 1;
  const int64_t accepted = read_index(p.num_accepted, task.row * p.num_accepted.stride[0]);
  const int64_t first = ssm::causal_conv1d::SlidingWindow::first_entry(accepted);
  const TensorView& from = unless_no_row(p.in.state, p.mapping.resumes(task.row) ? slot : kNoRow);
  for (int v = 0; v < task.vectors; ++v)
    task.steps(from, slot, first, history, v).load(task.past_inputs(v) + kept - history);
  convolve_sequence(task, p.y, range, [](int64_t, int, int) {});
  const int64_t written = history - 1 + range.length;
  for (int v = 0; v < task.vectors; ++v)
    task.steps(p.in.state, slot, 0, written, v).store(task.past_inputs(v) + kept - written);
}

void update_sequence(const causal_conv1d::UpdateParams& p, const Task& task) {
  static_assert(SlotMapping::kNone == kNoRow);
  const TensorView& offsets = p.in.sequences.cu_seqlens;
  const bool slides = p.num_accepted.present();
  if (task.row == p.shape.state_rows) {
    const StepRange padding = padding_steps(offsets, p.shape.length);
    if (slides) return fill_outputs(task, p.y, padding, 0.0f);
    for (int v = 0; v < task.vectors; ++v) std::fill_n(task.past_inputs(v), p.shape.kept, Vec{});
    return convolve_sequence(task, p.y, padding, [](int64_t, int, int) {});
  }
  const StepRange range = steps_of_row(offsets, task.row, p.shape.length);
  const int64_t source = p.mapping.source(task.row);
  if (source < 0) return fill_outputs(task, p.y, range, SlotMapping::filler(source));
  (slides ? slide_window : update_slots)(p, task, range, source);
}

}  // namespace

void causal_conv1d_kernel(const causal_conv1d::ForwardParams& p, const Plan& plan,
                          const Buffers& buffers) {
  parallel_tasks(plan.tasks, plan.threads, [&](int64_t index, int thread) {
    convolve_row(p, Task(p.shape, p.in, plan, buffers, index, thread));
  });
}

void causal_conv1d_kernel(const causal_conv1d::UpdateParams& p, const Plan& plan,
                          const Buffers& buffers) {
  parallel_tasks(plan.tasks, plan.threads, [&](int64_t index, int thread) {
    update_sequence(p, Task(p.shape, p.in, plan, buffers, index, thread));
  });
}

}  // namespace ssm::cpu::SSM_CPU_ISA
