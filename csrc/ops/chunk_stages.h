// The operators of chunk_states and chunk_readout.
#pragma once

#include "ops/tensors.h"
#include "params/chunk_stages.h"

namespace ssm::ops {

template <typename Device>
class ChunkStages {
 public:
  static void implement(torch::stable::detail::StableLibrary& library) {
    library.impl("chunk_states", &boxed_states);
    library.impl("_chunk_states_backward", &boxed_states_backward);
    library.impl("chunk_readout", &boxed_readout);
    library.impl("_chunk_readout_backward", &boxed_readout_backward);
  }

 private:
  using Shape = chunk_scan::Shape;

  struct StatesArguments {
    Stack& stack;
    Tensor x = stack.next<Tensor>(), dt = stack.next<Tensor>();
    Tensor A = stack.next<Tensor>(), B = stack.next<Tensor>();
    int64_t chunk_size = stack.next<int64_t>();
    OptionalTensor dt_bias = stack.next<OptionalTensor>();
    bool dt_softplus = stack.next<bool>();
    Limits dt_limit = stack.next<Limits>();
    OptionalTensor initial_state = stack.next<OptionalTensor>();

    template <typename Params>
    Shape view(const Call& call, Params& params) const {
      chunk_scan::Inputs& in = params.in;
      in.x = call.view("x", x), in.dt = call.view("dt", dt);
      in.A = call.view("A", A), in.B = call.view("B", B);
      in.dt_bias = call.view("dt_bias", dt_bias);
      in.initial_state = call.view("initial_state", initial_state);
      in.dt_transform = call.dt_transform(dt_softplus, dt_limit);
      params.chunks.size = chunk_size;
      return params.shape = chunk_scan::check_states(in, chunk_size);
    }
  };

  struct ReadoutArguments {
    Stack& stack;
    Tensor x = stack.next<Tensor>(), states = stack.next<Tensor>();
    Tensor C = stack.next<Tensor>(), dA_cumsum = stack.next<Tensor>();
    OptionalTensor D = stack.next<OptionalTensor>();

    template <typename Params>
    Shape view(const Call& call, Params& params) const {
      chunk_scan::Inputs& in = params.in;
      in.x = call.view("x", x), in.C = call.view("C", C), in.D = call.view("D", D);
      params.chunks.states = call.view("states", states);
      params.chunks.dA_cumsum = call.view("dA_cumsum", dA_cumsum);
      return params.shape = chunk_scan::check_readout(in, params.chunks);
    }
  };

  static void boxed_states(StableIValue* values, uint64_t, uint64_t) {
    Stack stack(values);
    const StatesArguments args{stack};

    const Call call(chunk_scan::kStatesName, args.x);
    chunk_scan::StatesParams params{};
    const Shape s = args.view(call, params);
    const int64_t count = params.chunks.count(s.length);
    const Tensor results[] = {
        call.empty({s.batch, count, s.heads, s.head_dim, s.states}, ScalarType::Float),
        call.empty({s.batch, s.heads, count, args.chunk_size}, ScalarType::Float),
        call.empty({s.batch, s.heads, s.head_dim, s.states}, ScalarType::Float)};
    params.chunks.states = call.view("states", results[0]);
    params.chunks.dA_cumsum = call.view("dA_cumsum", results[1]);
    params.final_state = call.view("final_state", results[2]);
    Device::run(call, params);
    for (const Tensor& result : results) stack.give(result);
  }

  static void boxed_states_backward(StableIValue* values, uint64_t, uint64_t) {
    Stack stack(values);
    const StatesArguments args{stack};
    const auto states = stack.next<Tensor>();
    const auto grad_states = stack.next<OptionalTensor>();
    const auto grad_dA_cumsum = stack.next<OptionalTensor>();
    const auto grad_final_state = stack.next<OptionalTensor>();
    const Wanted wanted(stack);

    const Call call(chunk_scan::kStatesName, args.x);
    chunk_scan::StatesBackwardParams params{};
    const Shape s = args.view(call, params);
    params.chunks.states = call.view("states", states);
    params.grad_chunks = {args.chunk_size, call.view("grad_states", grad_states),
                          call.view("grad_dA_cumsum", grad_dA_cumsum)};
    chunk_scan::check_chunks(chunk_scan::kStatesName, s, params.chunks);
    chunk_scan::check_chunks(chunk_scan::kStatesName, s, params.grad_chunks);
    params.grad_final_state =
        call.incoming("grad_final_state", grad_final_state, "(batch, H, P, N)",
                      {s.batch, s.heads, s.head_dim, s.states});

    ScanGradients& grad = params.grad;
    const std::vector<Tensor> results =
        call.new_gradients(wanted, {{args.x, &grad.x},
                                    {args.dt, &grad.dt},
                                    {args.A, &grad.A},
                                    {args.B, &grad.B},
                                    {args.dt_bias, &grad.dt_bias},
                                    {args.initial_state, &grad.initial_state}});
    Device::run(call, params);
    for (const Tensor& result : results) stack.give(result);
  }

  static void boxed_readout(StableIValue* values, uint64_t, uint64_t) {
    Stack stack(values);
    const ReadoutArguments args{stack};

    const Call call(chunk_scan::kReadoutName, args.x);
    chunk_scan::ReadoutParams params{};
    args.view(call, params);
    const Tensor y = call.empty_like(args.x);
    params.y = call.view("y", y);
    Device::run(call, params);
    stack.give(y);
  }

  static void boxed_readout_backward(StableIValue* values, uint64_t, uint64_t) {
    Stack stack(values);
    const ReadoutArguments args{stack};
    const auto grad_y = stack.next<Tensor>();
    const Wanted wanted(stack);

    const Call call(chunk_scan::kReadoutName, args.x);
    chunk_scan::ReadoutBackwardParams params{};
    const Shape s = args.view(call, params);
    params.grad_y = call.incoming("grad_y", grad_y, "(batch, length, H, P)",
                                  {s.batch, s.length, s.heads, s.head_dim});

    ScanGradients& grad = params.grad;
    chunk_scan::Chunks& of_chunks = params.grad_chunks;
    const std::vector<Tensor> results =
        call.new_gradients(wanted, {{args.x, &grad.x},
                                    {args.states, &of_chunks.states},
                                    {args.C, &grad.C},
                                    {args.dA_cumsum, &of_chunks.dA_cumsum},
                                    {args.D, &grad.D}});
    Device::run(call, params);
    for (const Tensor& result : results) stack.give(result);
  }
};

}  // namespace ssm::ops
