#include "params/rms_norm.h"

#include <algorithm>

#include "params/arguments.h"

namespace ssm::rms_norm {
namespace {

void arrange(Shape& shape, Inputs& in, std::initializer_list<TensorView*> others) {
  for (const auto& views : {{&in.x, &in.z, &in.residual}, others}) {
    for (TensorView* view : views) *view = unflatten(with_leading_axes(*view, 3), 2, shape.groups);
  }
  shape.outer = in.x.size[0];
  shape.inner = in.x.size[1];
  in.weight = unflatten(in.weight, 0, shape.groups);
  in.bias = unflatten(in.bias, 0, shape.groups);
}

}  // namespace

ForwardParams read(const Arguments& args) {
  const Operand x = args.floating("x");
  const int64_t width = x.width();
  ForwardParams params{};
  Inputs& in = params.in;
  in.x = x;
  in.z = args.floating("z").has_shape_of(x);
  in.residual = args.floating("residual").has_shape_of(x);
  in.weight = args.floating("weight").has_shape("(width,)", {width});
  in.bias = args.floating("bias").has_shape("(width,)", {width});
  in.eps = read_eps(args);
  in.norm_before_gate = args.flag("norm_before_gate");

  const std::optional<int64_t> size = args.integer("group_size");
  if (size && (*size < 1 || width % *size != 0)) {
    args.fail("group_size must divide the width " + std::to_string(width) + " of x, got " +
              std::to_string(*size));
  }
  params.shape.groups = size ? std::max<int64_t>(width / *size, 1) : 1;
  params.shape.size = width / params.shape.groups;
  return params;
}

float read_eps(const Arguments& args) {
  const double eps = *args.number("eps");
  if (!(eps >= 0)) args.fail("eps must be at least 0, got " + number_text(eps));
  return static_cast<float>(eps);
}

ForwardParams in_groups(ForwardParams p) {
  arrange(p.shape, p.in, {&p.y, &p.sum});
  return p;
}

BackwardParams in_groups(BackwardParams p) {
  Gradients& grad = p.grad;
  arrange(p.shape, p.in, {&p.grad_y, &p.grad_sum, &grad.x, &grad.z, &grad.residual, &p.y});
  grad.weight = unflatten(grad.weight, 0, p.shape.groups);
  grad.bias = unflatten(grad.bias, 0, p.shape.groups);
  return p;
}

}  // namespace ssm::rms_norm
