#pragma once

#include "cpu/causal_conv1d/launch.h"
#include "cpu/chunk_scan/launch.h"
#include "cpu/chunk_scan/mamba3/launch.h"
#include "cpu/deferred_update/launch.h"
#include "cpu/few_rows/launch.h"
#include "cpu/gamma/launch.h"
#include "cpu/hybrid/launch.h"
#include "cpu/linear_scan/launch.h"
#include "cpu/rms_norm/launch.h"
#include "cpu/s5/launch.h"
#include "cpu/selective_scan/launch.h"
#include "cpu/state_update/launch.h"
#include "runners/mamba2_step.h"
#include "runners/runner.h"

namespace ssm::runners {

// Their functions are told apart by the type of the params.
namespace cpu_kernels {
using namespace cpu::causal_conv1d;
using namespace cpu::chunk_scan;
using namespace cpu::deferred_update;
using namespace cpu::gamma;
using namespace cpu::hybrid;
using namespace cpu::linear_scan;
using namespace cpu::few_rows;
using namespace cpu::mamba3;
using namespace cpu::rms_norm;
using namespace cpu::s5;
using namespace cpu::selective_scan;
using namespace cpu::state_update;
}  // namespace cpu_kernels

template <typename Memory>
class Cpu : Runner<Memory> {
 public:
  Cpu(const Memory& memory, int threads, bool dry = false)
      : Runner<Memory>(memory, dry), threads_(threads) {}

  void run(const mamba2_step::Params& params) const { run_in_parts(*this, this->memory(), params); }

  template <typename Params>
  void run(const Params& params) const {
    const auto plan = cpu_kernels::plan(params, threads_);
    this->launch(cpu_kernels::workspace_bytes(params, plan),
                 [&](void* workspace) { cpu_kernels::run(params, plan, workspace); });
  }

 private:
  int threads_;
};

}  // namespace ssm::runners
