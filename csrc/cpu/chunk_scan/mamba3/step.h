// One token of one head, in place on the pools.
#pragma once

#include "cpu/chunk_scan/mamba3/tokens.h"

namespace ssm::cpu::SSM_CPU_ISA::turning {

class Stepper {
 public:
  Stepper(const mamba3::UpdateParams& update, const mamba3::StepBuffers& buffers, int thread);

  // Without a source the states start from zero, and without a target they are dropped.
  void step(const Tokens& token, int64_t source, int64_t target) const;

  // Gives the token this output.
  void fill(const Tokens& token, float value) const;

 private:
  void pass_phases(const Tokens& token, float dt, int64_t source, int64_t target) const;
  void stage_turned(float* to, const TensorView& projection, const TensorView& bias,
                    const Tokens& token, int rank) const;
  template <int kRanks>
  void pass_state(const Tokens& token, const Trapezoid& trapezoid, int64_t source,
                  int64_t target) const;

  const mamba3::Shape& shape_;
  const Inputs& in_;
  const TensorView& y_;
  const States& pools_;
  const mamba3::StepScratch scratch_;
  const int64_t row_floats_;
};

}  // namespace ssm::cpu::SSM_CPU_ISA::turning
