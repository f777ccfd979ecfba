// The plan of a call with matrix products. It mirrors runtime/planning/blocks.py.
#pragma once

#include <array>
#include <optional>
#include <vector>

#include "values.h"

OPWRIGHT_BEGIN_SHARED
namespace opwright {

struct Op;

struct BlockPlan {
  using Axes = std::vector<int64_t>;

  struct Slot {
    Axes axes;
    std::optional<c10::ScalarType> dtype;
    bool is_whole;
    bool is_padded;
  };
  // With a negative slot, it stands for a tensor that has only a shape.
  struct Use {
    int64_t slot;
    Axes axes;
  };
  enum class Merge { Sum, Mean, Product, Max, Min };
  struct Result {
    Use use;
    c10::ScalarType dtype;
    Positions along, own, over;
    Merge merge;
  };
  enum class Kind { Kernel, Product, Copy };
  struct Run {
    Kind kind;
    const Op* op;
    std::vector<std::optional<Use>> takes;
    std::vector<std::optional<Result>> gives;
    std::vector<std::pair<bool, int64_t>> facts;
    bool is_trimmed;
  };
  struct Pass {
    Axes loops;
    std::vector<Run> runs;
  };

  std::vector<int64_t> block;
  std::vector<Slot> slots;
  std::vector<Pass> passes;
  std::optional<std::array<int64_t, 3>> triangle;
  std::vector<std::pair<size_t, int64_t>> sized;
  int64_t rest;
  int64_t run;
};

}  // namespace opwright
OPWRIGHT_END_SHARED
