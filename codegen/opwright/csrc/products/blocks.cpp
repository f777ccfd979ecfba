// The driver of a formula with matrix products. For each block, it runs the products and the
// generated kernels between them. It only queues work, so a CUDA graph can record it.
#include <ATen/core/LegacyTypeDispatch.h>
#include <ATen/ops/empty.h>
#include <ATen/ops/maximum.h>
#include <ATen/ops/minimum.h>
#include <c10/core/DeviceGuard.h>

#include "formula/operands.h"
#include "kernels.h"
#include "products/multiply.h"
#include "tensors/memory.h"
#include "tensors/unfolded.h"

namespace opwright {
namespace {

at::Tensor allocate(c10::IntArrayRef sizes, c10::ScalarType dtype, c10::Device device) {
  return device.is_cpu() ? empty_on_cpu(sizes, dtype)
                         : at::empty(sizes, at::device(device).dtype(dtype));
}

// The strides of a temporary along each axis, and then its number of elements.
at::DimVector strides_of(const BlockPlan::Slot& slot, c10::IntArrayRef extents) {
  constexpr int64_t kLongRow = 512, kPadding = 16;
  at::DimVector strides(extents.size(), 0);
  int64_t step = 1;
  for (auto axis = slot.axes.rbegin(); axis != slot.axes.rend(); ++axis) {
    strides[*axis] = std::exchange(step, step * extents[*axis]);
    if (slot.is_padded && axis == slot.axes.rbegin() && step >= kLongRow) {
      step = (step + 2 * kPadding - 1) / (2 * kPadding) * (2 * kPadding) + kPadding;
    }
  }
  strides.push_back(step);
  return strides;
}

// One sample of a call.
class Blocks {
  using Merge = BlockPlan::Merge;
  using Result = BlockPlan::Result;
  using Run = BlockPlan::Run;
  using Use = BlockPlan::Use;

 public:
  Blocks(const Op& op, Arguments arguments, const Prepared& call, int64_t sample)
      : op_(op),
        arguments_(arguments),
        call_(call),
        placed_(call.plan->placed),
        plan_(*placed_.blocks),
        sizes_(placed_.sizes.data(), plan_.block.size()),
        starts_(sizes_.size(), 0),
        extents_(plan_.block.begin(), plan_.block.end()),
        slots_(plan_.slots.size()) {
    size_t slot = 0;
    for (const at::Tensor& output : call.outputs) {
      add_operand(slot++, output.defined() ? &output : nullptr, sample, /*is_output=*/true);
    }
    for (const size_t position : op.operands) {
      add_operand(slot++, tensor_in(arguments[position]), sample, /*is_output=*/false);
    }
  }

  void run() {
    for (const BlockPlan::Pass& pass : plan_.passes) {
      c10::SmallVector<int64_t, 16> last_blocks;
      for (const Run& step : pass.runs) {
        last_blocks.append(step.gives.size(), -1);
      }
      do {
        int64_t* last = last_blocks.data();
        for (const Run& step : pass.runs) {
          run_step(step, std::exchange(last, last + step.gives.size()));
        }
      } while (advance(pass.loops));
      for (size_t slot = 0; slot < slots_.size(); ++slot) {
        if (!plan_.slots[slot].is_whole) {
          slots_[slot] = {};
        }
      }
    }
    for (const auto& [output, written] : copies_back_) {
      output.copy_(written);
    }
  }

 private:
  struct Memory {
    at::Tensor tensor;
    int64_t offset = 0;
    at::DimVector strides;  // along each axis, if it is whole
    std::optional<Unfolded> operand;
  };

  // Within a block, each axis has one stride. If `...` has none, the tensor goes through a copy.
  void add_operand(size_t slot, const at::Tensor* given, int64_t sample, bool is_output) {
    if (given == nullptr) {
      return;
    }
    const bool batched = op_.formula->batched;
    Unfolded layout(*given, placed_.operands[slot], placed_.rest, batched);
    Memory& memory = slots_[slot];
    memory = {*given, given->storage_offset() + sample * layout.strides[0]};
    if (!layout.has_single_strides(plan_.run)) {
      layout.sizes[0] = 1;
      const at::Tensor view = given->as_strided(layout.sizes, layout.strides, memory.offset);
      memory = {at::empty(layout.sizes, view.options())};
      layout.strides = at::DimVector(memory.tensor.strides());
      if (is_output) {
        copies_back_.emplace_back(view, memory.tensor);
      } else {
        memory.tensor.copy_(view);
      }
    }
    memory.strides.resize(sizes_.size(), 0);
    const BlockPlan::Axes& axes = plan_.slots[slot].axes;
    for (size_t i = 0; i < axes.size(); ++i) {
      memory.strides[axes[i]] = *layout.stride_of(i, plan_.run);
    }
    memory.operand = std::move(layout);
  }

  // Moves to the next block. False once all loops are back at their starts.
  bool advance(c10::IntArrayRef loops) {
    for (auto axis = loops.rbegin(); axis != loops.rend(); ++axis) {
      int64_t& start = starts_[*axis];
      const int64_t run = *axis == plan_.rest ? std::min(plan_.run, sizes_[*axis]) : sizes_[*axis];
      start = (start + extents_[*axis]) % sizes_[*axis];
      extents_[*axis] = std::min(plan_.block[*axis], run - start % run);
      const uint64_t bit = uint64_t{1} << *axis;
      started_.bits = start ? started_.bits | bit : started_.bits & ~bit;
      if (start) {
        return true;
      }
    }
    return false;
  }

  // The extents of the block, for a step or a value that has the rows of the triangle.
  at::DimVector trimmed() const {
    at::DimVector extents = extents_;
    if (plan_.triangle) {
      const auto [row, column, offset] = *plan_.triangle;
      extents[column] =
          std::clamp<int64_t>(starts_[row] + extents[row] + offset, 1, sizes_[column]);
    }
    return extents;
  }

  // The current block of a slot. A temporary gets its memory at its first use.
  Region region(int64_t slot) {
    const BlockPlan::Slot& planned = plan_.slots[slot];
    Memory& memory = slots_[slot];
    Region found{&memory.tensor, memory.offset};
    for (const int64_t axis : planned.axes) {
      found.axes.add(axis);
    }
    if (planned.dtype && !memory.tensor.defined()) {
      memory.strides = strides_of(planned, planned.is_whole ? sizes_ : plan_.block);
      memory.tensor = allocate(memory.strides.pop_back_val(), *planned.dtype, call_.device);
    }
    if (!planned.is_whole) {
      const bool has_rows = plan_.triangle && found.axes.has(plan_.triangle->front());
      found.strides = strides_of(planned, has_rows ? trimmed() : extents_);
      return found;
    }
    found.strides = memory.strides;
    for (size_t i = 0; i < planned.axes.size(); ++i) {
      const int64_t start = starts_[planned.axes[i]];
      found.offset += memory.operand ? memory.operand->offset_of(i, start)
                                     : start * found.strides[planned.axes[i]];
    }
    return found;
  }

  c10::IValue view(const Use& use, c10::IntArrayRef extents) {
    if (use.slot < 0) {
      return allocate(1, call_.promotion.dtype, call_.device).expand(extents[use.axes[0]]);
    }
    const Region found = region(use.slot);
    return found.base->defined() ? c10::IValue(found.view(use.axes, extents)) : c10::IValue();
  }

  // Whether this block must compute it. A loop that it does not depend on leaves it as it is.
  // `last` is the number of the block that it was last computed for, or -1.
  bool is_due(const std::optional<Result>& result, int64_t& last) const {
    if (!result || (started_.bits & ~result->along.bits)) {
      return false;
    }
    int64_t number = 0;
    for (const size_t axis : result->own) {
      number = number * sizes_[axis] + starts_[axis];
    }
    return std::exchange(last, number) != number;
  }

  // Whether this block adds to what earlier ones have left. The first block overwrites it, unless
  // it is trimmed: the columns that it skips must then start at zero.
  bool adds(const Result& result) {
    if (started_.bits & result.over.bits) {
      return true;
    }
    const bool needs_zeros = result.over.bits && (result.merge == Merge::Mean ||
                                                  (plan_.triangle && result.merge == Merge::Sum));
    if (needs_zeros) {
      region(result.use.slot).view(result.use.axes, extents_).zero_();
    }
    return needs_zeros;
  }

  void merge(const Result& result, at::Tensor total, const at::Tensor& part) {
    double share = 1;
    for (const size_t axis : result.over) {
      share *= static_cast<double>(extents_[axis]) / static_cast<double>(sizes_[axis]);
    }
    if (!adds(result)) {
      total.copy_(part);
    } else if (result.merge == Merge::Sum) {
      total.add_(part);
    } else if (result.merge == Merge::Mean) {
      total.add_(part, share);
    } else if (result.merge == Merge::Product) {
      total.mul_(part);
    } else {
      result.merge == Merge::Max ? at::maximum_out(total, total, part)
                                 : at::minimum_out(total, total, part);
    }
  }

  Stack kernel_arguments(const Run& step, c10::IntArrayRef extents, Positions due) {
    Stack stack(arguments_.begin(), arguments_.end() - op_.output_mask.has_value());
    auto slot = static_cast<int64_t>(call_.outputs.size());
    for (const size_t position : op_.operands) {
      stack[position] = view({slot, plan_.slots[slot].axes}, extents);
      ++slot;
    }
    for (const auto& [position, axis] : plan_.sized) {
      stack[position] = extents[axis];
    }
    for (const std::optional<Use>& use : step.takes) {
      stack.push_back(use ? view(*use, extents) : c10::IValue());
    }
    for (const auto& [is_start, axis] : step.facts) {
      stack.emplace_back(is_start ? starts_[axis] : sizes_[axis]);
    }
    if (step.op->output_mask) {
      stack.emplace_back(static_cast<int64_t>(due.bits));
    }
    return stack;
  }

  void run_kernel(const Run& step, c10::IntArrayRef extents, Positions due) {
    const Op& op = *step.op;
    const Stack arguments = kernel_arguments(step, extents, due);
    const c10::ScalarType dtype = call_.promotion.dtype;
    Prepared call{{dtype, *find_kernels(op, call_.device.type(), dtype),
                   *op.formula->variants[static_cast<size_t>(kind_of(dtype))]},
                  call_.device};
    call.plan = op.planner->plan(arguments, dtype);
    call.outputs.resize(step.gives.size());
    for (const size_t i : due) {
      const Result& result = *step.gives[i];
      const at::Tensor target = view(result.use, extents).toTensor();
      call.outputs[i] =
          result.over.bits ? allocate(target.sizes(), result.dtype, call_.device) : target;
    }
    execute(op, arguments, call, /*in_place=*/false);
    for (const size_t i : due) {
      if (const Result& result = *step.gives[i]; result.over.bits) {
        merge(result, view(result.use, extents).toTensor(), call.outputs[i]);
      }
    }
  }

  void run_product(const Run& step, c10::IntArrayRef extents) {
    const Result& result = *step.gives[0];
    const Region left = region(step.takes[0]->slot), right = region(step.takes[1]->slot),
                 target = region(result.use.slot);
    TORCH_INTERNAL_ASSERT(target.base->scalar_type() == result.dtype);
    const bool is_added = adds(result);
    if (left.base->defined() && right.base->defined()) {
      multiply(left, right, target, extents, is_added, call_.promotion.dtype);
    } else if (!is_added) {
      target.view(result.use.axes, extents).zero_();  // an absent tensor reads as zero
    }
  }

  void run_step(const Run& step, int64_t* last_blocks) {
    Positions due;
    for (size_t i = 0; i < step.gives.size(); ++i) {
      if (is_due(step.gives[i], last_blocks[i])) {
        due.add(i);
      }
    }
    if (due.bits == 0) {
      return;
    }
    const at::DimVector extents = step.is_trimmed ? trimmed() : extents_;
    if (step.kind == BlockPlan::Kind::Kernel) {
      run_kernel(step, extents, due);
    } else if (step.kind == BlockPlan::Kind::Product) {
      run_product(step, extents);
    } else {
      const Use& target = step.gives[0]->use;
      const at::Tensor source = region(step.takes[0]->slot).view(target.axes, extents);
      view(target, extents).toTensor().copy_(source);
    }
  }

  const Op& op_;
  Arguments arguments_;
  const Prepared& call_;
  const Placed& placed_;
  const BlockPlan& plan_;
  c10::IntArrayRef sizes_;
  at::DimVector starts_, extents_;
  Positions started_;  // the loops that are past their first block
  c10::SmallVector<Memory, 8> slots_;
  c10::SmallVector<std::pair<at::Tensor, at::Tensor>, 2> copies_back_;
};

}  // namespace

void run_in_blocks(const Op& op, Arguments arguments, const Prepared& call) {
  const at::AutoDispatchBelowADInplaceOrView below;
  const c10::impl::ExcludeDispatchKeyGuard no_autocast(c10::autocast_dispatch_keyset);
  const c10::DeviceGuard guard(call.device);
  const auto& first = call.plan->outputs[0]->front();
  const int64_t samples = op.formula->batched ? first.sizes[0].expect_int() : 1;
  for (int64_t sample = 0; sample < samples; ++sample) {
    Blocks(op, arguments, call, sample).run();
  }
}

}  // namespace opwright
