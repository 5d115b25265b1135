#include "params/scan_update.h"

namespace ssm {
namespace {

template <typename Update, typename... Size>
void check_pool(const Update& update, const char* axes, Size... sizes) {
  const Checker check(Update::kName);
  check.floating("state", update.pool);
  check.rank("state", update.pool, axes, 1 + sizeof...(sizes));
  check.shape("state", update.pool, axes, {update.pool.size[0], sizes...});
  const char* rows = update.scan.in.sequences.cu_seqlens.present() ? "sequences" : "batch";
  check_slots(check, update.slots, update.pool, rows, update.scan.shape.state_rows, kNoTokenAxis);
}

}  // namespace

void check(SelectiveScanUpdate& update) {
  const auto s = update.scan.shape = selective_scan::check(update.scan.in, update.kName);
  check_pool(update, "(slots, dim, N)", s.dim, s.states);
}

void check(ChunkScanUpdate& update) {
  const auto s = update.scan.shape = chunk_scan::check(update.scan.in, update.kName);
  check_pool(update, "(slots, H, P, N)", s.heads, s.head_dim, s.states);
}

}  // namespace ssm
