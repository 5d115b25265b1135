#include "params/gamma.h"

namespace ssm::gamma {

void check(const ExponentialParams& p) {
  const Checker check(kScanName);
  for (const auto& [name, matrix] : {std::pair{"Z", &p.Z}, {"direction", &p.direction}}) {
    check.shape(name, *matrix, "(hidden, hidden)", {p.Z.size[0], p.Z.size[0]});
    if (matrix->present() && matrix->dtype != DType::kFloat64) {
      check.fail(std::string(name) + " must be float64");
    }
  }
}

void check(const RecurrenceParams& p) {
  const Checker check(kScanName);
  check.rank("h", p.h, "(batch, length, hidden)", 3);
  check.shape("M", p.M, "(hidden, hidden)", {p.h.size[2], p.h.size[2]});
  if (p.h.dtype != DType::kFloat32 || p.M.dtype != DType::kFloat64) {
    check.fail("h must be float32, and M float64");
  }
}

void check(const UpdateParams& p) {
  const Checker check(kUpdateName);
  for (const auto& [name, tensor] : {std::pair{"u", &p.u},
                                     {"A", &p.A},
                                     {"B", &p.B},
                                     {"C", &p.C},
                                     {"D", &p.D},
                                     {"state", &p.state},
                                     {"dt", &p.dt}}) {
    check.floating(name, *tensor);
  }
  check.rank("u", p.u, "(batch, features)", 2);
  check.rank("A", p.A, "(hidden, hidden)", 2);
  check.shape("A", p.A, "(hidden, hidden)", {p.hidden(), p.hidden()});
  check.shape("B", p.B, "(hidden, features)", {p.hidden(), p.features()});
  check.shape("C", p.C, "(features, hidden)", {p.features(), p.hidden()});
  check.shape("D", p.D, "(features,)", {p.features()});
  check.rank("dt", p.dt, "()", 0);
  check.shape("state", p.state, "(batch, hidden)", {p.batch(), p.hidden()});
  check.writable("state", p.state);
}

}  // namespace ssm::gamma
