#include "params/pool.h"

namespace ssm {
namespace {

void check_inside(const Checker& check, const char* name, const TensorView& indices, int64_t row,
                  int64_t pad, int64_t slots) {
  const int64_t count = indices.rank == 2 ? indices.size[1] : indices.present();
  for (int64_t i = 0; i < count; ++i) {
    const int64_t slot = read_index(indices, row * indices.stride[0] + i * indices.stride[1]);
    if (slot == pad || (slot >= 0 && slot < slots)) continue;
    check.fail(std::string(name) + " must be pad_index or among the " + std::to_string(slots) +
               " slots of state, got " + std::to_string(slot) + " in row " + std::to_string(row));
  }
}

// Calls body(row, slot, whether it is written) for each slot that a row uses.
template <typename Body>
void for_each_use(const Routes& routes, int64_t rows, Body body) {
  for (int64_t row = 0; row < rows; ++row) {
    const int64_t source = routes.source(row);
    if (source == Routes::kNone) continue;
    body(row, source, false);
    for (int64_t token = 0; token < routes.targets(); ++token) {
      const int64_t target = routes.target(row, source, token);
      if (target != Routes::kNone) body(row, target, true);
    }
  }
}

}  // namespace

void check_slots(const Checker& check, const Slots& slots, const TensorView& state,
                 const char* rows_name, int64_t rows, int64_t tokens) {
  check.writable("state", state);
  if (!slots.state_indices.present() && state.size[0] < rows) {
    check.fail("without state_indices, state must have a slot for each of the " +
               std::to_string(rows) + " rows, got " + std::to_string(state.size[0]));
  }
  check.integer("state_indices", slots.state_indices);
  check.integer("dst_indices", slots.dst_indices);
  check.boolean("has_initial_state", slots.has_initial_state);
  const std::string axes = std::string("(") + rows_name + ",)";
  check.shape("state_indices", slots.state_indices, axes.c_str(), {rows});
  if (slots.dst_indices.rank == 2 && tokens != kNoTokenAxis) {
    check.shape("dst_indices", slots.dst_indices, "(batch, tokens)", {rows, tokens});
  } else {
    check.shape("dst_indices", slots.dst_indices, axes.c_str(), {rows});
  }
  check.shape("has_initial_state", slots.has_initial_state, axes.c_str(), {rows});
}

void check_routes(const Checker& check, const Slots& slots, const TensorView& state, int64_t rows,
                  int64_t* writers) {
  const Routes routes(slots, state);
  for (int64_t row = 0; row < rows; ++row) {
    if (routes.source(row) != Routes::kBad) continue;
    check_inside(check, "state_indices", slots.state_indices, row, slots.pad_index, state.size[0]);
    check_inside(check, "dst_indices", slots.dst_indices, row, slots.pad_index, state.size[0]);
  }
  for_each_use(routes, rows, [&](int64_t, int64_t slot, bool) { writers[slot] = Routes::kNone; });
  for_each_use(routes, rows, [&](int64_t row, int64_t slot, bool written) {
    if (written) writers[slot] = row;
  });
  for_each_use(routes, rows, [&](int64_t row, int64_t slot, bool) {
    if (writers[slot] == Routes::kNone || writers[slot] == row) return;
    check.fail("a slot that one row writes must be no other's, but row " +
               std::to_string(writers[slot]) + " writes slot " + std::to_string(slot) +
               " and row " + std::to_string(row) + " uses it");
  });
}

}  // namespace ssm
