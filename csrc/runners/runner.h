// A runner takes an operator's checked params, makes its plan, gets its workspace and launches it.
// The torch bindings and the C API share the runners, and differ in where memory comes from.
#pragma once

#include "params/scan_update.h"
#include "params/workspace.h"

namespace ssm::runners {

// `Memory` has with_workspace(bytes, body), which calls body(pointer) or throws. Calls may nest.
template <typename Memory>
class Runner {
 public:
  // A dry run asks for its memory, but reads and launches nothing.
  Runner(const Memory& memory, bool dry) : memory_(memory), dry_(dry) {}

 protected:
  const Memory& memory() const { return memory_; }
  bool dry() const { return dry_; }

  template <typename Body>
  void launch(int64_t workspace_bytes, Body body) const {
    memory_.with_workspace(workspace_bytes, [&](void* workspace) {
      if (!dry_) body(workspace);
    });
  }

 private:
  const Memory& memory_;
  bool dry_;
};

}  // namespace ssm::runners
