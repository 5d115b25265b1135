#include "params/scan_update.h"

#include "params/arguments.h"

namespace ssm {
namespace {

// `sizes` are those of one slot.
template <typename Update, typename... Size>
void read_pool(const Arguments& args, Update& update, const char* axes, Size... sizes) {
  const Operand state = args.floating("state").has_rank(axes, 1 + sizeof...(sizes));
  args.result("out", args.floating("x"));
  update.pool = state.has_shape(axes, {state.size(0), sizes...}).is_exclusive();
  update.mapping = {read_slots(args, update.pool, update.rows(), Targets::kLast), update.pool};
}

}  // namespace

SelectiveScanUpdate read_selective_scan_update(const Arguments& args) {
  SelectiveScanUpdate update{};
  update.scan = selective_scan::read(args);
  const selective_scan::Shape& s = update.scan.shape;
  read_pool(args, update, "(slots, dim, N)", s.dim, s.states);
  return update;
}

ChunkScanUpdate read_chunk_scan_update(const Arguments& args) {
  ChunkScanUpdate update{};
  update.scan = chunk_scan::read(args);
  const chunk_scan::Shape& s = update.scan.shape;
  read_pool(args, update, "(slots, H, P, N)", s.heads, s.head_dim, s.states);
  return update;
}

}  // namespace ssm
