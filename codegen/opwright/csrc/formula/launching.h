// Runs a tensor formula on an accelerator.
#pragma once

#include "formula/promotion.h"
#include "plan.h"

namespace opwright {

void launch_stages(const Op& op, const Promotion& promotion, const Kernel& kernel, const Plan& plan,
                   Arguments arguments, c10::ArrayRef<at::Tensor> outputs, c10::Device device);

}  // namespace opwright
