// A state crosses pieces of a sequence, in turn, from their summaries:
//
//   h = own, if a sequence starts in the piece; or else own + exp(dt_sum * rate) * h
#pragma once

#include "params/checker.h"

namespace ssm::pieces {

inline constexpr const char* kName = "cross_pieces";

// own             (pieces, rows, channels, states)
// dt_sums         (pieces, rows, channels)
// rates           (channels, states)
// restarts        (pieces, rows), bool. Absent means none.
// first, last     (rows, channels, states). An absent first is zero.
struct Params {
  TensorView own, dt_sums, rates, restarts, first, last;
  bool reverse = false;
};

inline void check(const Params& p) {
  const Checker check(kName);
  check.rank("own", p.own, "(pieces, rows, channels, states)", 4);
  const int64_t* size = p.own.size;
  for (const TensorView* view : {&p.own, &p.dt_sums, &p.rates, &p.first}) {
    check.floating("each tensor", *view);
  }
  check.boolean("restarts", p.restarts);
  check.shape("dt_sums", p.dt_sums, "(pieces, rows, channels)", {size[0], size[1], size[2]});
  check.shape("rates", p.rates, "(channels, states)", {size[2], size[3]});
  check.shape("restarts", p.restarts, "(pieces, rows)", {size[0], size[1]});
  check.shape("first", p.first, "(rows, channels, states)", {size[1], size[2], size[3]});
}

}  // namespace ssm::pieces
