#include "cpu/pool/kernels.h"

namespace ssm::cpu::pool {

Plan plan(const Transfer& params, int threads) {
  const int64_t* size = params.states.size;
  return {useful_threads(size[0] * size[1] * size[2] * size[3], threads)};
}

void run(const ReadParams& params, const Plan& plan, void*) {
  SSM_FOR_ACTIVE_ISA(read_pool)(params, plan);
}

void run(const WriteParams& params, const Plan& plan, void*) {
  SSM_FOR_ACTIVE_ISA(write_pool)(params, plan);
}

}  // namespace ssm::cpu::pool
