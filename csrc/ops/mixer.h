// All of a Mamba layer after its input projection, as one operator for each model and pass.
//
// The backward pass computes the convolution and dt again, which is cheap, and its kernels write
// the input of the output projection again as they go. So the forward pass saves only one large
// tensor beside its arguments: Mamba's checkpoints, or Mamba-2's scan result. BiMamba saves the
// checkpoints of both its directions, and their scans' sum.
#pragma once

#include "ops/mixer_mamba1.h"
#include "ops/mixer_mamba2.h"
#include "ops/registry.h"

namespace ssm::mixer {

inline std::string listed(const char* type, std::initializer_list<const char*> names) {
  std::string list;
  for (const char* name : names) list += std::string(", ") + type + " " + name;
  return list;
}

// These three, like `listed`, start with a comma.
inline std::string common_parameters(const Names& names) {
  return listed("Tensor", {names.conv_weight}) +
         listed("Tensor?", {names.conv_bias, names.A, names.A_log, names.D, names.dt_bias});
}

inline std::string mamba1_parameters(const Names& names) {
  return common_parameters(names) + listed("Tensor", {names.x_weight, names.dt_weight});
}

inline std::string mamba1_saved(const Names& names, const char* checkpoints_type) {
  return listed("Tensor", {names.made_A, names.selected}) +
         listed(checkpoints_type, {names.checkpoints});
}

// The parts of the schemas in which the models differ.
struct Model {
  std::string name;
  std::string parameters;  // These follow `projected`.
  std::string results;     // The forward pass adds these for the backward pass.
  std::string saved;       // The backward pass takes them in this form.
  ops::Registry::Check read;
};

template <typename Kernels>
void add_scans(ops::Registry& registry, const Model& model) {
  const std::string& name = model.name;
  const std::string scan = "Tensor projected" + model.parameters +
                           ", Tensor? out_weight=None, Tensor? out_bias=None, " +
                           ops::kSequenceArguments;
  registry.add("_" + name + "(" + scan + ") -> Tensor", Kernels::forward, model.read);
  registry.add("_" + name + "_forward(" + scan + ") -> (Tensor" + model.results + ")",
               Kernels::forward);
  registry.add(ops::backward_schema(name, scan, model.saved.substr(2) + ", Tensor grad_out"),
               Kernels::backward);
}

template <typename Kernels>
void add_update(ops::Registry& registry, const Model& model, const std::string& kind,
                const std::string& last, const std::string& ring = "") {
  registry.add("_" + model.name + "_" + kind + "(Tensor(a!) conv_state, Tensor(b!) ssm_state, " +
                   ring + "Tensor projected" + model.parameters + ", " + last + ") -> Tensor",
               Kernels::forward, model.read);
}

template <typename Kernels>
void add_causal_model(ops::Registry& registry, const Model& model) {
  add_scans<Kernels>(registry, model);
  add_update<Kernels>(registry, model, "step",
                      "Tensor? state_indices=None, Tensor? dst_indices=None");
  add_update<Kernels>(registry, model, "prefill", "Tensor has_initial_state");
}

template <typename Device>
void add_operators(ops::Registry& registry) {
  const Model mamba1{.name = "mamba_mixer",
                     .parameters = mamba1_parameters(kNames),
                     .results = mamba1_saved(kNames, "Tensor"),
                     .saved = mamba1_saved(kNames, "Tensor?"),
                     .read = read_mamba1};
  add_causal_model<Mamba1Layer<Device>>(registry, mamba1);

  const Model bimamba{
      .name = "bimamba_mixer",
      .parameters = mamba1.parameters + mamba1_parameters(kReverseNames),
      .results = mamba1.results + mamba1_saved(kReverseNames, "Tensor") + ", Tensor mixed",
      .saved = mamba1.saved + mamba1_saved(kReverseNames, "Tensor?") + ", Tensor mixed",
      .read = read_bimamba};
  add_scans<BiMambaLayer<Device>>(registry, bimamba);

  const std::string saved = listed("Tensor", {"made_A", "scanned"});
  const Model mamba2{
      .name = "mamba2_mixer",
      .parameters =
          common_parameters(kNames) +
          ", float[]? dt_limit, int groups, Tensor? norm_weight, float eps, bool norm_before_gate",
      .results = saved,
      .saved = saved,
      .read = read_mamba2};
  add_causal_model<Mamba2Layer<Device>>(registry, mamba2);
  add_update<Mamba2Layer<Device>>(registry, mamba2, "deferred_step", "Tensor positions",
                                  "Tensor(c!) ring_x, Tensor(d!) ring_B, Tensor(e!) ring_dt, ");
}

}  // namespace ssm::mixer
