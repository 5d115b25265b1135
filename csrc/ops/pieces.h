// The operator that carries a state across the pieces of other ranks. On the CPU, Python does it.
#pragma once

#include "ops/tensors.h"
#include "params/pieces.h"

namespace ssm::ops {

template <typename Device>
void boxed_cross_pieces(StableIValue* values, uint64_t, uint64_t) {
  Stack stack(values);
  const auto own = stack.next<Tensor>(), dt_sums = stack.next<Tensor>(),
             rates = stack.next<Tensor>();
  const auto restarts = stack.next<OptionalTensor>(), first = stack.next<OptionalTensor>();

  const Call call(pieces::kName, own, "own");
  pieces::Params params{call.view("own", own),     call.view("dt_sums", dt_sums),
                        call.view("rates", rates), call.view("restarts", restarts),
                        call.view("first", first), {},
                        stack.next<bool>()};
  pieces::check(params);
  const Tensor last = call.empty(params.own.size + 1, 3, ScalarType::Float);
  params.last = call.view("last", last);
  Device::run(call, params);
  stack.give(last);
}

}  // namespace ssm::ops
