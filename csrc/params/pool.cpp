#include "params/pool.h"

#include <algorithm>

#include "params/arguments.h"
#include "params/row_range.h"

namespace ssm {
namespace {

void check_inside(const Arguments& args, const char* name, const TensorView& indices, int64_t row,
                  int64_t pad, int64_t slots) {
  const int64_t count = indices.rank == 2 ? indices.size[1] : indices.present();
  for (int64_t i = 0; i < count; ++i) {
    const int64_t slot = read_index(indices, row * indices.stride[0] + i * indices.stride[1]);
    if (slot == pad || (slot >= 0 && slot < slots)) continue;
    args.fail(std::string(name) + " must be pad_index or among the " + std::to_string(slots) +
              " slots of state, got " + std::to_string(slot) + " in row " + std::to_string(row));
  }
}

// Calls body(row, slot, whether it is written) for each slot that a row uses.
template <typename Body>
void for_each_use(const SlotMapping& mapping, int64_t rows, Body body) {
  for (int64_t row = 0; row < rows; ++row) {
    const int64_t source = mapping.source(row);
    if (source == SlotMapping::kNone) continue;
    body(row, source, false);
    for (int64_t token = 0; token < mapping.targets(); ++token) {
      const int64_t target = mapping.target(row, source, token);
      if (target != SlotMapping::kNone) body(row, target, true);
    }
    if (mapping.checkpoint_offset(row)) body(row, mapping.checkpoint(row), true);
  }
}

// A call allocates nothing, so this goes through the pool in windows whose writers fit the stack.
void check_collisions(const Arguments& args, const SlotMapping& mapping, int64_t rows,
                      int64_t slots) {
  constexpr int64_t kWindow = 1024;
  int64_t writers[kWindow];
  for (int64_t first = 0, next; first < slots; first = next) {
    const auto is_inside = [&](int64_t slot) { return slot >= first && slot - first < kWindow; };
    next = slots;
    for_each_use(mapping, rows, [&](int64_t, int64_t slot, bool) {
      if (is_inside(slot)) writers[slot - first] = SlotMapping::kNone;
      if (slot - first >= kWindow) next = std::min(next, slot);
    });
    for_each_use(mapping, rows, [&](int64_t row, int64_t slot, bool is_written) {
      if (is_written && is_inside(slot)) writers[slot - first] = row;
    });
    for_each_use(mapping, rows, [&](int64_t row, int64_t slot, bool) {
      const int64_t writer = is_inside(slot) ? writers[slot - first] : SlotMapping::kNone;
      if (writer == SlotMapping::kNone || writer == row) return;
      args.fail("a slot that one row writes must be no other's, but row " + std::to_string(writer) +
                " writes slot " + std::to_string(slot) + " and row " + std::to_string(row) +
                " uses it");
    });
  }
}

// Says why SlotMapping::fits is false for this row.
[[noreturn]] void explain_misfit(const Arguments& args, const Slots& slots, int64_t row,
                                 int64_t tokens, int64_t slot_count) {
  const auto fail = [&](const std::string& requirement, int64_t value) {
    args.fail(requirement + ", got " + std::to_string(value) + " in row " + std::to_string(row));
  };
  const bool is_speculative = slots.num_accepted.present();
  const int64_t columns = slots.dst_indices.size[1];
  const std::string all_columns = "the " + std::to_string(columns) + " columns of " +
                                  (is_speculative ? "state_indices" : "dst_indices");
  if (slots.dst_indices.rank == 2 && tokens > columns) {
    fail("a row must have no more tokens than " + all_columns, tokens);
  }
  if (is_speculative) {
    fail("num_accepted must be from 0 to " + all_columns, value_in_row(slots.num_accepted, row));
  }
  const int64_t offset = value_in_row(slots.checkpoint_offsets, row);
  if (offset < 0 || offset > tokens) {
    fail("checkpoint_offsets must be from 0 to the row's " + std::to_string(tokens) + " tokens",
         offset);
  }
  check_inside(args, "checkpoint_indices", slots.checkpoint_indices, row, slots.pad_index,
               slot_count);
  args.fail("a checkpoint needs a slot of its own, but row " + std::to_string(row) +
            " also reads or writes slot " +
            std::to_string(value_in_row(slots.checkpoint_indices, row)));
}

// Packed rows may have fewer tokens than the indices have columns.
TensorView read_token_slots(const Operand& indices, const PoolRows& rows) {
  if (!rows.cu_seqlens.present()) {
    return indices.has_shape("(batch, tokens)", {rows.count, rows.length});
  }
  return indices.has_shape("(sequences, most tokens)", {rows.count, indices.size(1)});
}

void read_speculation(const Arguments& args, const PoolRows& rows, Slots& slots) {
  const Operand indices = args.integers("state_indices");
  if (!indices.present() || args.find("dst_indices").present) {
    args.fail("num_accepted needs state_indices, and cannot go with dst_indices");
  }
  indices.has_shape("(rows, 1 + drafts)", {rows.count, std::max<int64_t>(indices.size(1), 1)});
  if (!rows.cu_seqlens.present() && indices.size(1) < rows.length) {
    indices.fail_shape("have a column for each of the " + std::to_string(rows.length) + " tokens");
  }
  slots.state_indices = indices;
  slots.dst_indices = indices;
}

Slots read_shapes(const Arguments& args, const PoolRows& rows, Targets targets) {
  const char* axes = rows.cu_seqlens.present() ? "(sequences,)" : "(batch,)";
  const auto for_each_row = [&](const Operand& values) -> TensorView {
    return values.has_shape(axes, {rows.count});
  };
  Slots slots;
  if (targets == Targets::kSpeculative) {
    slots.num_accepted = for_each_row(args.integers("num_accepted"));
  }
  if (slots.num_accepted.present()) {
    read_speculation(args, rows, slots);
  } else {
    const Operand written = args.integers("dst_indices");
    slots.state_indices = for_each_row(args.integers("state_indices"));
    slots.dst_indices = written.rank() == 2 && targets != Targets::kLast
                            ? read_token_slots(written, rows)
                            : for_each_row(written);
  }
  slots.has_initial_state = for_each_row(args.booleans("has_initial_state"));
  slots.checkpoint_offsets = for_each_row(args.integers("checkpoint_offsets"));
  slots.checkpoint_indices = for_each_row(args.integers("checkpoint_indices"));
  if (slots.checkpoint_offsets.present() != slots.checkpoint_indices.present()) {
    args.fail("pass both checkpoint_offsets and checkpoint_indices, or neither");
  }
  slots.pad_index = args.integer("pad_index").value_or(-1);
  return slots;
}

}  // namespace

Slots read_slots(const Arguments& args, const TensorView& state, const PoolRows& rows,
                 Targets targets) {
  const Slots slots = read_shapes(args, rows, targets);
  const int64_t count = state.size[0];
  if (!slots.state_indices.present() && count < rows.count) {
    args.fail("without state_indices, state must have a slot for each of the " +
              std::to_string(rows.count) + " rows, got " + std::to_string(count));
  }

  const SlotMapping mapping(slots, state);
  const bool has_indices =
      mapping.has_sources() || mapping.has_targets() || mapping.has_checkpoints();
  const auto names = {"state_indices",      "dst_indices",        "num_accepted",
                      "checkpoint_offsets", "checkpoint_indices", "cu_seqlens"};
  if (!has_indices || !args.are_readable(names)) return slots;
  for (int64_t row = 0; row < rows.count; ++row) {
    if (mapping.source(row) == SlotMapping::kBad) {
      check_inside(args, "state_indices", slots.state_indices, row, slots.pad_index, count);
      check_inside(args, "dst_indices", slots.dst_indices, row, slots.pad_index, count);
    }
    const int64_t tokens = range_on_host(rows, row).length;
    if (!mapping.fits(row, tokens)) explain_misfit(args, slots, row, tokens, count);
  }
  check_collisions(args, mapping, rows.count, count);
  return slots;
}

}  // namespace ssm
