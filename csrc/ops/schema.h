// An operator's schema: the one list of its arguments, which the bindings and Python both read.
#pragma once

#include <string>
#include <vector>

namespace ssm::ops {

struct Schema {
  enum class Type { kTensor, kInt, kBool, kFloat, kFloatList, kScalarType };

  struct Parameter {
    std::string name;
    Type type;
    bool is_optional, is_written;
  };

  // It takes the subset of torch's syntax that our operators use.
  explicit Schema(const std::string& text);

  std::string text;
  std::string name;   // It has the overload's name too, if any.
  std::string label;  // Messages begin with this, which is the name that users know.
  std::vector<Parameter> parameters;
  std::vector<std::string> results;  // The name of a result may be empty.
};

// The schema of NAME's derivative. It takes NAME's arguments, then `extra` ones, then a mask with a
// bit for each result. The results are the gradients of the tensors that are not indices. Python
// fills the arguments by name: from the call, from its results, and with grad_RESULT.
std::string backward_schema(const std::string& name, const std::string& arguments,
                            const std::string& extra);

// The arguments that several operators share. A new argument goes last, with a default.
inline const std::string kRecurrenceArguments =
    "Tensor x, Tensor dt, Tensor A, Tensor B, Tensor C, Tensor? D=None, Tensor? z=None, "
    "Tensor? dt_bias=None, bool dt_softplus=False, float[]? dt_limit=None";
inline const std::string kSequenceArguments = "Tensor? seq_idx=None, Tensor? cu_seqlens=None";
inline const std::string kScanArguments =
    kRecurrenceArguments + ", Tensor? initial_state=None, " + kSequenceArguments;
inline const std::string kScanGradients = "Tensor grad_y, Tensor? grad_final_state";
inline const std::string kSlotArguments =
    "Tensor? state_indices=None, Tensor? dst_indices=None, int pad_index=-1";
inline const std::string kPrefillArguments =
    kSlotArguments + ", Tensor? cu_seqlens=None, Tensor? has_initial_state=None";
inline const std::string kCheckpointArguments =
    "Tensor? checkpoint_offsets=None, Tensor? checkpoint_indices=None";

}  // namespace ssm::ops
