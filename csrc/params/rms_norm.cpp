#include "params/rms_norm.h"

#include <algorithm>
#include <cstdio>

namespace ssm::rms_norm {

int64_t check(const Inputs& in, int64_t width, const int64_t* group_size) {
  const Checker check(kName);
  check.floating("x", in.x);
  check.floating("weight", in.weight);
  check.floating("bias", in.bias);
  check.floating("z", in.z);
  check.floating("residual", in.residual);
  check.shape("weight", in.weight, "(width,)", {width});
  check.shape("bias", in.bias, "(width,)", {width});
  if (!(in.eps >= 0)) {
    char eps[32];
    std::snprintf(eps, sizeof(eps), "%g", in.eps);
    check.fail(std::string("eps must be at least 0, got ") + eps);
  }
  if (!group_size) return 1;
  if (*group_size < 1 || width % *group_size != 0) {
    check.fail("group_size must divide the width " + std::to_string(width) + " of x, got " +
               std::to_string(*group_size));
  }
  return std::max<int64_t>(width / *group_size, 1);
}

}  // namespace ssm::rms_norm
