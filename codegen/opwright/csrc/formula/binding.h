// The operands of one call of an elementwise formula, as its kernel takes them.
#pragma once

#include <ATen/Parallel.h>
#include <ATen/TensorIterator.h>

#include "formula/calls.h"
#include "formula/staging.h"

namespace opwright {

inline Number number_in(const c10::IValue& value) {
  if (value.isDouble()) {
    return {value.toDouble(), 0, 0};
  }
  if (const at::Tensor* tensor = tensor_in(value)) {
    return read_number(tensor->const_data_ptr(), tensor->scalar_type());
  }
  if (!is_number(value)) {
    return {};  // what is absent reads as zero
  }
  const c10::Scalar scalar = value.toScalar();
  if (scalar.type() == at::kUInt64) {
    return {scalar.toDouble(), 0, static_cast<int64_t>(scalar.toUInt64())};
  }
  const auto wide = scalar.toComplexDouble();
  return {wide.real(), wide.imag(), scalar.isIntegral(/*includeBool=*/true) ? scalar.toLong() : 0};
}

// A call's operands, sorted into those in memory and those passed by value.
class Binding {
 public:
  Binding(const Op& op, Arguments arguments, const Prepared& call, Sums sums = {})
      : data_(call.outputs.size() + op.operands.size(), nullptr),
        numbers_(data_.size()),
        dtypes_(data_.size(), c10::ScalarType::Undefined),
        sums_(sums),
        attributes_(attributes_of(op, arguments, call.promotion.dtype)) {
    const Promotion& promotion = call.promotion;
    size_t operand = 0;
    for (const at::Tensor& output : call.outputs) {
      if (output.defined()) {
        add_stored(operand, output, output.mutable_data_ptr(), /*is_output=*/true);
        stored_.back().is_summed = !sums.empty() && sums[operand].defined();
      }
      ++operand;
    }
    for (const size_t position : op.operands) {
      const at::Tensor* tensor = tensor_in(arguments[position]);
      if (!promotion.variant.reads.has(position)) {
        // Only its shape and dtype matter.
      } else if (tensor && !is_cpu_scalar(*tensor)) {
        add_stored(operand, *tensor, tensor->const_data_ptr(), /*is_output=*/false);
      } else if (promotion.variant.compared.has(position) &&
                 !op.formula->unpromoted.has(position)) {  // as the integers of an exact form are
        numbers_[operand] = round_number(number_in(arguments[position]), promotion.dtype);
      } else {
        numbers_[operand] = number_in(arguments[position]);
      }
      ++operand;
    }
  }

  Operands operands() const { return {data_.data(), numbers_.data(), attributes_.data()}; }
  size_t num_operands() const { return data_.size(); }
  c10::ArrayRef<Stored> stored() const { return stored_; }
  c10::ArrayRef<const at::Tensor*> tensors() const { return tensors_; }
  Sums sums() const { return sums_; }
  const at::Tensor& first_output() const { return *tensors_.front(); }

  bool needs_conversion(const Kernel& kernel) const {
    return std::any_of(stored_.begin(), stored_.end(), [&](const Stored& stored) {
      return stored.dtype != kernel.operand_dtypes[stored.operand];
    });
  }

  // On the calling thread, since it may load the second part of the runtime.
  void find_converters(const Kernel& kernel) {
    for (Stored& stored : stored_) {
      const c10::ScalarType wanted = kernel.operand_dtypes[stored.operand];
      if (stored.is_summed || stored.dtype != wanted) {
        stored.converter = converter_of(stored, wanted);
      }
    }
  }

  // Whether a device's kernel for dense operands takes their dtypes.
  bool has_dense_dtypes(const Kernel& kernel) const {
    return std::all_of(stored_.begin(), stored_.end(), [&](const Stored& stored) {
      return kernel.device_operands[stored.operand].takes(stored.dtype);
    });
  }

  Launch dense_launch(const Kernel& kernel, void* stream) const {
    const c10::ScalarType* const mixed = needs_conversion(kernel) ? dtypes_.data() : nullptr;
    return {operands(), mixed, first_output().numel(), true, 0, nullptr, nullptr, stream};
  }

  at::TensorIterator iterator() const {
    at::TensorIteratorConfig config;
    config.check_all_same_dtype(false).resize_outputs(false).set_check_mem_overlap(false);
    if (!sums_.empty()) {
      config.enforce_linear_iteration();  // which the partial sums follow
    }
    for (size_t i = 0; i < stored_.size(); ++i) {
      stored_[i].is_output ? config.add_output(*tensors_[i]) : config.add_const_input(*tensors_[i]);
    }
    return config.build();
  }

  // Each operand's data, from this element on. They must be dense.
  c10::SmallVector<char*, 8> data_from(int64_t element) const {
    c10::SmallVector<char*, 8> data = data_;
    for (const Stored& stored : stored_) {
      data[stored.operand] += element * c10::elementSize(stored.dtype);
    }
    return data;
  }

  // `data` as the grid gives it, with each sum moved to this thread's own.
  c10::SmallVector<char*, 8> for_this_thread(char* const* data) const {
    c10::SmallVector<char*, 8> own(data, data + stored_.size());
    for (size_t i = 0; i < own.size(); ++i) {
      if (stored_[i].is_summed && sums_[stored_[i].operand].size(0) > 1) {
        own[i] += at::get_thread_num() * sums_[stored_[i].operand].stride(0) * sizeof(double);
      }
    }
    return own;
  }

 private:
  void add_stored(size_t operand, const at::Tensor& tensor, const void* data, bool is_output) {
    data_[operand] = static_cast<char*>(const_cast<void*>(data));
    dtypes_[operand] = tensor.scalar_type();
    stored_.push_back({operand, tensor.scalar_type(), is_output});
    tensors_.push_back(&tensor);
  }

  c10::SmallVector<char*, 8> data_;
  c10::SmallVector<Number, 8> numbers_;
  c10::SmallVector<c10::ScalarType, 8> dtypes_;
  Sums sums_;
  c10::SmallVector<Number, 4> attributes_;
  c10::SmallVector<Stored, 8> stored_;
  c10::SmallVector<const at::Tensor*, 8> tensors_;
};

}  // namespace opwright
