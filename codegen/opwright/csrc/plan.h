// What `infer_meta` says about a call. Python works it out, and the answers are remembered.
#pragma once

#include <functional>
#include <memory>
#include <mutex>
#include <unordered_map>

#include "products/plan.h"
#include "shared.h"
#include "values.h"

OPWRIGHT_BEGIN_SHARED
namespace opwright {

struct Meta {
  at::SymDimVector sizes;
  c10::ScalarType dtype;

  // A negative size depends on values. Equal ones stand for equal sizes.
  static bool is_unknown(const c10::SymInt& size) { return size.maybe_as_int().value_or(0) < 0; }
  bool is_known() const { return std::none_of(sizes.begin(), sizes.end(), is_unknown); }
};

// Where the axes of a tensor formula lie in its tensors. runtime/planning/tensor_rules.py explains
// it.
struct Placed {
  struct Axis {
    int64_t size;
    int64_t dim;
    int64_t step;
    int64_t rest_dims;
  };
  struct Tail {
    int64_t output;
    int64_t start;
    int64_t source;
  };
  std::vector<int64_t> sizes;
  std::vector<int64_t> rest;
  std::vector<std::vector<Axis>> operands;
  std::vector<Tail> tails;
  size_t nesting = 0;
  std::vector<int64_t> lines;
  std::vector<bool> spaced;
  bool may_overwrite = true;
  std::vector<Meta> saved;
  std::optional<BlockPlan> blocks;
};

class Recording;

// Mirrors shapes/plan.py.
struct Plan {
  std::vector<std::optional<std::vector<Meta>>> outputs;  // one Meta, unless it is a list
  // The arguments that take more dims in front, with the sizes that each one broadcasts to.
  std::vector<std::pair<size_t, std::optional<at::SymDimVector>>> leading;
  Positions batched_outputs;
  std::vector<std::pair<size_t, c10::IValue>> batched_attributes;
  bool kernel_broadcasts = false;
  bool is_dynamic = false;
  Placed placed;
  // What a kernel with `replay` did out of place, and in place. Access is atomic.
  mutable std::shared_ptr<const Recording> recordings[2];
};

class Planner {
 public:
  using Infer = std::function<Plan(Arguments, c10::ScalarType, bool is_fake)>;

  // No plan depends on the arguments that are `ignored`.
  Planner(Infer infer, bool remembers, bool reads_strides, Positions ignored)
      : infer_(std::move(infer)),
        remembers_(remembers),
        reads_strides_(reads_strides),
        ignored_(ignored) {}

  // Raises if the arguments do not fit each other. `dtype` is the kernel's. For a call that
  // `is_fake`, a size that depends on values is a new symbol.
  std::shared_ptr<const Plan> plan(Arguments arguments, c10::ScalarType dtype,
                                   bool is_fake = false);

 private:
  Infer infer_;
  bool remembers_;
  bool reads_strides_;
  Positions ignored_;
  std::mutex mutex_;
  std::unordered_map<std::string, std::shared_ptr<const Plan>> known_;
};

}  // namespace opwright
OPWRIGHT_END_SHARED
