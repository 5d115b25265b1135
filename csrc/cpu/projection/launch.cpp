#include "cpu/projection/kernels.h"

namespace ssm::cpu::projection {

int plan(const Params& p, int threads) {
  return useful_threads(p.x.size[0] * p.weight.size[0] * p.weight.size[1], threads);
}

void run(const Params& params, int threads, void*) { SSM_FOR_ACTIVE_ISA(project)(params, threads); }

}  // namespace ssm::cpu::projection
