// Chooses a Plan from a model of its costs. This header needs no CUDA toolkit.
#pragma once

#include <algorithm>
#include <cmath>
#include <stdexcept>

#include "cuda/chunk_scan/plan.h"

namespace ssm::cuda::chunk_scan {

class Planner {
 public:
  Planner(const Workload& work, const Device& device, const Overrides& forced)
      : work_(work), forced_(forced), multiprocessors_(device.multiprocessors) {
    block_bytes_ =
        (forced.shared_bytes ? forced.shared_bytes : device.shared_bytes) - kReservedSharedBytes;
    if (work.batch_invariant) {
      forced_.splits = 1;
      forced_.recomputes_prefix = forced_.joins_rows = false;
    }
    const bool floats = work.type == DType::kFloat32;
    plan_.type = work.type;
    // In float32 only Mamba-2's plain recurrence has wgmma kernels, which keeps the build short.
    const bool is_plain = work.updates_state && !work.builds_tiles && !work.narrow_states;
    plan_.wgmma = device.hopper && !forced.mma_sync && (!floats || is_plain);
    plan_.time_major = plan_.wgmma && !floats && work.prefers_time_major;
    // These backward kernels have the registers for two tiles only with wgmma.
    const bool is_narrow = !plan_.wgmma && (floats || (work.builds_tiles && work.is_backward));
    plan_.tiles_n = !is_narrow && work.shape.states > kTileStates ? 2 : 1;
    plan_.state_tiles =
        static_cast<int>(at_least_1(ceil_div(work.shape.states, plan_.state_tile_size())));
    plan_.gates = work.gated ? 1 + (work.builds_tiles && work.is_backward) : 0;
    plan_.round_groups = work.shape.groups;
    plan_.round_head_tiles = at_least_1(tiles_per_group(work.shape));
    plan_.forward = plan_scan(Pass::kForward, /*directions=*/1);
  }

  // Plans chunk_scan, chunk_states or chunk_readout.
  Plan forward() {
    plan_.state_passing = plan_scan(Pass::kStatePassing, /*directions=*/1);
    return plan_;
  }

  Plan backward() {
    plan_backward_pipeline();
    plan_rounds();
    plan_.backward_head_tiles = backward_head_tiles();
    plan_.backward_grid_chunks = backward_grid_chunks();
    plan_.state_passing = plan_scan(Pass::kStatePassing, /*directions=*/2);
    return plan_;
  }

 private:
  enum class Pass { kForward, kStatePassing, kSummary };

  // These are rough costs, in cycles of an H100.
  static constexpr double kBytesPerCycle = 11;   // A multiprocessor's share of the bandwidth.
  static constexpr double kBlockCycles = 7000;   // A block's start and end.
  static constexpr double kSplitCycles = 10000;  // The two further launches that splits need.
  static constexpr double kLoadCycles = 2000;    // A load that the pipeline does not hide.
  static constexpr double kStartCycles = 10000;  // The splits' states go out to memory and back.
  static constexpr double kRoundCycles = 40000;  // What a round adds to the backward kernel.
  static constexpr double kBuildCycles = 600;    // What Mamba-3's builders add to a chunk.

  static int64_t at_least_1(int64_t count) { return std::max<int64_t>(count, 1); }

  bool has_floats() const { return work_.type == DType::kFloat32; }

  static void require_room(const Pipeline& pipeline) {
    if (pipeline.stages == 0) {
      throw std::runtime_error("ssm_cuda: the GPU has too little shared memory for chunk_scan");
    }
  }

  // Returns the pipeline with as many stages as fit, which may be none.
  Pipeline deepest(const Footprint& bytes, int max_stages = kMaxStages) const {
    const int room = block_bytes_ - Pipeline(bytes, 0).shared_bytes;
    const int stages = std::clamp(room / (bytes.stage + bytes.side), 0, max_stages);
    return {bytes, stages};
  }

  int state_tiles_at_once(Pass pass) const {
    const bool has_room = plan_.wgmma && !has_floats() && !work_.builds_tiles;
    return pass == Pass::kForward && has_room && plan_.state_tiles == 2 ? 2 : 1;
  }

  int tiles_n(Pass pass) const { return state_tiles_at_once(pass) * plan_.tiles_n; }

  Pipeline scan_pipeline(Pass pass, int head_tiles) const {
    const TileOffset first{plan_.tile_bytes()};
    if (pass != Pass::kForward) {
      return deepest(StatePassingLayout::footprint(first, tiles_n(pass), head_tiles));
    }
    const auto footprint = [&](int lookahead) {
      const bool scaled = work_.type == DType::kFloat16;
      return ForwardLayout::footprint(first, tiles_n(pass), head_tiles, plan_.gates, lookahead,
                                      scaled);
    };
    const Pipeline ahead = deepest(footprint(1));
    return ForwardLayout::lookahead(ahead.stages) ? ahead : deepest(footprint(0), /*max_stages=*/1);
  }

  // Estimates the time that a block takes for one chunk.
  double chunk_cycles(Pass pass, int head_tiles) const {
    const bool forward = pass == Pass::kForward;
    double slowness = has_floats() ? 2 : 1;
    if (forward && !plan_.wgmma) {
      slowness *= 2;
    } else if (forward && work_.type == DType::kFloat16) {
      slowness *= 1.5;
    }
    const int fixed = forward ? 1000 : pass == Pass::kStatePassing ? 800 : 500;
    const int of_head_tile = forward ? 1000 : 500;
    // In float32 the consumers' products take turns on the tensor cores.
    const double cycles = slowness * (fixed + (1 + has_floats()) * of_head_tile * head_tiles) +
                          work_.builds_tiles * kBuildCycles;
    const int stages = scan_pipeline(pass, head_tiles).stages;
    if (stages > (forward ? 2 : 1)) return cycles;
    return cycles + kLoadCycles * (stages == 1 && forward ? 2 : 1);
  }

  int64_t blocks(int head_tiles, int64_t scans) const {
    return scans * ceil_div(plan_.round_head_tiles, head_tiles);
  }

  double memory_cycles(double bytes) const { return bytes / (kBytesPerCycle * multiprocessors_); }

  // Estimates a launch, which is bound by its waves of blocks or by memory. Each of its `scans`
  // takes the head tiles of one group through `chunks` chunks.
  double launch_cycles(Pass pass, int head_tiles, int64_t scans, int64_t chunks) const {
    const double block = kBlockCycles + chunks * chunk_cycles(pass, head_tiles);
    const int64_t waves = ceil_div(blocks(head_tiles, scans), multiprocessors_);
    const double bytes = (pass == Pass::kSummary ? 1.1 : 2.1) * plan_.tile_bytes() * scans *
                         plan_.round_head_tiles * chunks;
    return std::max(waves * block, kBlockCycles + memory_cycles(bytes));
  }

  // A way to split time, and what it costs for one launch's state tiles.
  struct Candidate {
    double cycles = HUGE_VAL;
    int64_t splits = 1;
    bool recomputes_prefix = false;
    bool joins_rows = false;
    int64_t summary_parts = 1;
  };

  Candidate best_division(Pass pass, int head_tiles, int directions) const {
    const Candidate split = best_split(pass, head_tiles, directions);
    if (pass != Pass::kForward || !work_.may_join_rows) return split;
    if (forced_.splits)
      return forced_.joins_rows ? with_joined_rows(head_tiles, forced_.splits) : split;
    // Only a launch of several waves has rows to spare for joining.
    const int64_t row_blocks = blocks(head_tiles, plan_.round_groups);
    Candidate best;
    for (int waves = 1;
         waves <= 8 && 2 * waves * multiprocessors_ <= row_blocks * work_.shape.batch; ++waves) {
      const Candidate joined = with_joined_rows(head_tiles, waves * multiprocessors_ / row_blocks);
      if (joined.cycles < best.cycles) best = joined;
    }
    return 1.1 * best.cycles < split.cycles ? best : split;
  }

  // Takes the most splits, up to a limit, whose equal shares of the chunks are whole sequences.
  Candidate with_joined_rows(int head_tiles, int64_t max_splits) const {
    const int64_t chunks = work_.shape.batch * work_.chunks;
    Candidate candidate;
    candidate.splits = at_least_1(max_splits);
    while (ceil_div(chunks, candidate.splits) % work_.chunks != 0) --candidate.splits;
    candidate.cycles =
        launch_cycles(Pass::kForward, head_tiles, plan_.round_groups * candidate.splits,
                      ceil_div(chunks, candidate.splits));
    candidate.joins_rows = true;
    return candidate;
  }

  Candidate best_split(Pass pass, int head_tiles, int directions) const {
    const int64_t scans = at_least_1(directions * work_.shape.batch * plan_.round_groups);
    Candidate best = with_summary(pass, head_tiles, scans);
    if (pass != Pass::kForward || work_.keeps_checkpoints || work_.builds_tiles) return best;
    if (forced_.splits) {
      best.recomputes_prefix = forced_.recomputes_prefix;
      return best;
    }
    const Candidate other = with_prefix(head_tiles, scans);
    return other.cycles < best.cycles ? other : best;
  }

  // Tries no split at all, and the splits that fill one to four waves of blocks.
  Candidate with_summary(Pass pass, int head_tiles, int64_t scans) const {
    Candidate best;
    for (int waves = 0; waves <= 4; ++waves) {
      const int64_t filling =
          std::min(waves * multiprocessors_ / blocks(head_tiles, scans), work_.chunks / 2);
      const int64_t splits = forced_.splits ? forced_.splits : at_least_1(filling);
      const int64_t chunks = ceil_div(work_.chunks, splits);
      double cycles = launch_cycles(pass, head_tiles, scans * splits, chunks);
      int64_t parts = 1;
      if (splits > 1) {
        // A summary takes only the last sequence of its split.
        const int64_t last = std::min(chunks, ceil_div(work_.chunks, at_least_1(work_.sequences)));
        constexpr int64_t kMinPartChunks = 16;
        const int64_t room = multiprocessors_ / blocks(head_tiles, scans * (splits - 1));
        parts = forced_.summary_parts ? forced_.summary_parts
                                      : at_least_1(std::min(room, last / kMinPartChunks));
        const double summary = launch_cycles(Pass::kSummary, head_tiles,
                                             scans * (splits - 1) * parts, ceil_div(last, parts));
        cycles += pass == Pass::kForward ? kStartCycles : 0;
        cycles += kSplitCycles + state_tiles_at_once(pass) * summary;
      }
      if (cycles >= best.cycles) continue;
      best.cycles = cycles;
      best.splits = splits;
      best.summary_parts = parts;
    }
    return best;
  }

  // Tries as many splits as fit in one wave. The last split has the longest prefix to recompute.
  Candidate with_prefix(int head_tiles, int64_t scans) const {
    const int64_t max_splits = multiprocessors_ / blocks(head_tiles, scans);
    const int64_t chunks = at_least_1(ceil_div(work_.chunks, at_least_1(max_splits)));
    Candidate candidate;
    candidate.splits = ceil_div(work_.chunks, chunks);
    if (candidate.splits < 2) return {};
    const bool waits = scan_pipeline(Pass::kForward, head_tiles).stages == 1;
    const double prefix_chunk =
        0.9 * state_tiles_at_once(Pass::kForward) * chunk_cycles(Pass::kSummary, head_tiles) +
        waits * kLoadCycles;
    candidate.cycles = launch_cycles(Pass::kForward, head_tiles, scans * candidate.splits, chunks) +
                       (work_.chunks - chunks) * prefix_chunk;
    candidate.recomputes_prefix = true;
    return candidate;
  }

  ScanPlan plan_scan(Pass pass, int directions) const {
    const int max_consumers = pass == Pass::kForward
                                  ? max_forward_consumers(plan_.wgmma, has_floats(), tiles_n(pass))
                                  : max_state_passing_consumers(has_floats(), tiles_n(pass));
    const int max_head_tiles = work_.builds_tiles ? 1 : max_consumers;
    ScanPlan best;
    best.state_tiles = state_tiles_at_once(pass);
    double best_cycles = HUGE_VAL;
    for (int head_tiles = 1; head_tiles <= max_head_tiles; ++head_tiles) {
      const Pipeline pipeline = scan_pipeline(pass, head_tiles);
      if (pipeline.stages == 0) break;
      const Candidate split = best_division(pass, head_tiles, directions);
      const int forced = forced_.head_tiles_per_block;
      if (forced ? head_tiles > forced : split.cycles > best_cycles) continue;
      best_cycles = split.cycles;
      best.head_tiles_per_block = head_tiles;
      best.splits = static_cast<int>(split.splits);
      const bool needs_starts = work_.updates_state || pass != Pass::kForward;
      best.recomputes_prefix = needs_starts && split.recomputes_prefix;
      best.joins_rows = split.joins_rows;
      best.summary_parts = static_cast<int>(split.summary_parts);
      best.summarizes =
          needs_starts && split.splits > 1 && !split.recomputes_prefix && !split.joins_rows;
      best.pipeline = pipeline;
      best.summary = scan_pipeline(Pass::kSummary, head_tiles);
    }
    require_room(best.pipeline);
    best.cycles = best_cycles;
    return best;
  }

  // Pairing chunks halves the checkpoints.
  void plan_backward_pipeline() {
    const auto pipeline = [&](bool paired) {
      const TileOffset first{plan_.tile_bytes()};
      return deepest(work_.builds_tiles ? BackwardLayout::with_own_bc(first, plan_.tiles_n)
                                        : BackwardLayout::footprint(first, plan_.tiles_n, paired));
    };
    const bool paired =
        plan_.wgmma && !work_.builds_tiles && !has_floats() && pipeline(true).stages >= 2;
    plan_.checkpoint_chunks = paired ? 2 : 1;
    plan_.backward = pipeline(paired);
    require_room(plan_.backward);
  }

  // A round's checkpoints take about as much memory as x, unless they would be too few to keep the
  // GPU busy. With more than 64 states they may take twice that, if one block can then have all the
  // head tiles of a group, because such a block writes dB and dC without partial sums. In that case
  // the checkpoints at the edges of sequences are allowed in addition. They are smaller than the
  // float32 states that they copy. Mamba-3 always gets twice, since its blocks have one head tile.
  void plan_rounds() {
    constexpr int kMinCheckpoints = 4096;
    const Shape& s = work_.shape;
    // A checkpoint of a 16-bit type can end after any eighth state.
    const bool whole = has_floats() || plan_.state_tiles > 1;
    plan_.checkpoint_states =
        whole ? plan_.state_tile_size() : static_cast<int>(8 * ceil_div(at_least_1(s.states), 8));

    // From here on, memory is counted in checkpoints.
    const int64_t inner_slots = 2 * (s.length / (plan_.checkpoint_chunks * kChunkSteps));
    const double per_slot = 1.0 * s.batch * tiles_per_group(s);
    const double per_group = per_slot * (inner_slots + work_.edge_rows);
    const double x_bytes =
        1.0 * s.batch * s.length * s.heads * s.head_dim * element_bytes(work_.type);
    const double x_size = x_bytes / plan_.checkpoint_bytes();
    const bool undivided = plan_.tiles_n == 2 && per_slot * inner_slots <= 2.05 * x_size &&
                           backward_head_tiles() == plan_.round_head_tiles;
    const double allowed = std::max<double>({(work_.builds_tiles ? 2.05 : 1.25) * x_size,
                                             kMinCheckpoints, undivided ? per_group + 1 : 0});
    const int64_t rounds =
        forced_.rounds ? forced_.rounds : static_cast<int64_t>(per_group * s.groups / allowed) + 1;
    divide(rounds == 1 || forced_.rounds ? rounds : best_rounds(rounds));
  }

  // Returns the number of rounds that result.
  int64_t divide(int64_t rounds) {
    const int64_t groups = work_.shape.groups,
                  head_tiles = at_least_1(tiles_per_group(work_.shape));
    plan_.round_groups = ceil_div(groups, rounds);
    plan_.round_head_tiles = ceil_div(head_tiles, ceil_div(rounds, groups));
    return ceil_div(groups, plan_.round_groups) * ceil_div(head_tiles, plan_.round_head_tiles);
  }

  // A few more rounds than memory asks for may fill the waves of state passing better.
  int64_t best_rounds(int64_t fewest) {
    int64_t best = fewest;
    double best_cycles = HUGE_VAL;
    for (int64_t rounds = fewest; rounds <= fewest + 2; ++rounds) {
      const int64_t count = divide(rounds);
      const double cycles = count * (kRoundCycles + plan_scan(Pass::kStatePassing, 2).cycles);
      if (cycles >= best_cycles) continue;
      best = rounds;
      best_cycles = cycles;
    }
    return best;
  }

  // More head blocks fill the GPU better, but each loads B and C and writes its own dB and dC.
  int64_t backward_head_tiles() const {
    const int64_t all = plan_.round_head_tiles;
    if (forced_.head_tiles_per_block) return ceil_div(all, forced_.head_tiles_per_block);
    constexpr int64_t kBlockCost = 5;  // The unit is the work for one head tile.
    const int64_t chunks = work_.shape.batch * work_.chunks * plan_.round_groups;
    int64_t best = 1;
    int64_t best_cost = INT64_MAX;
    for (int64_t head_blocks = 1; head_blocks <= std::min(all, multiprocessors_); ++head_blocks) {
      const int64_t head_tiles = ceil_div(all, head_blocks);
      const int64_t cost =
          ceil_div(chunks * head_blocks, multiprocessors_) * (head_tiles + kBlockCost);
      if (cost >= best_cost) continue;
      best = head_tiles;
      best_cost = cost;
    }
    return best;
  }

  // Under Mamba-3 each block has partial sums for the biases, so a block takes all the chunks that
  // its multiprocessor would get.
  int64_t backward_grid_chunks() const {
    if (!work_.builds_tiles) return work_.chunks;
    const int64_t head_blocks = ceil_div(plan_.round_head_tiles, plan_.backward_head_tiles);
    const int64_t blocks = work_.shape.batch * work_.chunks * plan_.round_groups * head_blocks;
    return ceil_div(work_.chunks, at_least_1(ceil_div(blocks, multiprocessors_)));
  }

  Workload work_;
  Overrides forced_;
  int64_t multiprocessors_;
  int block_bytes_;
  Plan plan_{};
};

}  // namespace ssm::cuda::chunk_scan
