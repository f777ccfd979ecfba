// What `infer_meta` says about a call. Python works it out, and the answers are remembered.
#pragma once

#include <functional>
#include <memory>
#include <mutex>
#include <unordered_map>

#include "values.h"

namespace opwright {

struct Meta {
  at::SymDimVector sizes;
  c10::ScalarType dtype;
};

// Mirrors shapes/plan.py.
struct Plan {
  std::vector<std::optional<std::vector<Meta>>> outputs;  // one Meta, unless it is a list
  // The arguments that take more dims in front, with the sizes that each one broadcasts to.
  std::vector<std::pair<size_t, std::optional<at::SymDimVector>>> leading;
  Positions batched_outputs;
  std::vector<std::pair<size_t, c10::IValue>> batched_attributes;
  bool kernel_broadcasts = false;
};

class Planner {
 public:
  using Infer = std::function<Plan(Arguments, c10::ScalarType)>;

  Planner(Infer infer, bool remembers) : infer_(std::move(infer)), remembers_(remembers) {}

  // Raises if the arguments do not fit each other. `dtype` is the kernel's.
  std::shared_ptr<const Plan> plan(Arguments arguments, c10::ScalarType dtype);

 private:
  Infer infer_;
  bool remembers_;
  std::mutex mutex_;
  std::unordered_map<std::string, std::shared_ptr<const Plan>> known_;
};

}  // namespace opwright
