#include "formula/execution.h"

#include <ATen/Parallel.h>
#include <ATen/TensorIterator.h>
#include <c10/core/DeviceGuard.h>
#include <c10/core/impl/VirtualGuardImpl.h>

#include "formula/grid.h"
#include "formula/staging.h"
#include "kernels.h"
#include "layout.h"

namespace opwright {
namespace {

// Below this many elements, threads cost more than they save, however dear the formula.
constexpr int64_t kSmallestGrain = 4096;

Number number_in(const c10::IValue& value) {
  if (value.isDouble()) {
    return {value.toDouble(), 0, 0};
  }
  if (const at::Tensor* tensor = tensor_in(value)) {
    return read_number(tensor->const_data_ptr(), tensor->scalar_type());
  }
  if (!is_number(value)) {
    return {};  // an absent tensor reads as zero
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
  Binding(const Op& op, const Promotion& promotion, Arguments arguments,
          c10::ArrayRef<at::Tensor> outputs, Sums sums)
      : data_(outputs.size() + op.operands.size(), nullptr),
        numbers_(data_.size()),
        sums_(sums),
        attributes_(attributes_of(op, arguments, promotion.dtype)) {
    size_t operand = 0;
    for (const at::Tensor& output : outputs) {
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
      } else if (promotion.variant.compared.has(position)) {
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
    stored_.push_back({operand, tensor.scalar_type(), is_output});
    tensors_.push_back(&tensor);
  }

  c10::SmallVector<char*, 8> data_;
  c10::SmallVector<Number, 8> numbers_;
  Sums sums_;
  c10::SmallVector<Number, 4> attributes_;
  c10::SmallVector<Stored, 8> stored_;
  c10::SmallVector<const at::Tensor*, 8> tensors_;
};

void loop_on_cpu(const Kernel& kernel, const Binding& binding, bool dense, int64_t cost) {
  const int64_t numel = binding.first_output().numel();
  const int64_t grain = std::max(at::internal::GRAIN_SIZE / cost, kSmallestGrain);
  if (dense && !binding.needs_conversion(kernel)) {
    return on_threads(numel, grain, [&](int64_t begin, int64_t end) {
      Operands operands = binding.operands();
      const auto data = binding.data_from(begin);
      operands.data = data.data();
      kernel.loop(operands, {end - begin});
    });
  }
  Grid(binding.tensors())
      .for_each(grain, [&](char** data, const int64_t* strides, int64_t columns, int64_t rows) {
        run_staged(kernel, binding.operands(), binding.num_operands(), binding.stored(),
                   binding.for_this_thread(data).data(), strides, columns, rows);
      });
}

void launch_piece(const Kernel& kernel, const Binding& binding, const at::TensorIteratorBase& piece,
                  void* stream) {
  const size_t count = binding.num_operands();
  c10::SmallVector<char*, 8> data(count, nullptr);
  c10::SmallVector<c10::ScalarType, 8> dtypes(count, c10::ScalarType::Undefined);
  c10::SmallVector<int64_t, 32> strides(count * piece.ndim(), 0);
  for (int i = 0; i < piece.ntensors(); ++i) {
    const size_t operand = binding.stored()[i].operand;
    data[operand] = static_cast<char*>(piece.data_ptr(i));
    dtypes[operand] = piece.dtype(i);
    for (int dim = 0; dim < piece.ndim(); ++dim) {
      strides[dim * count + operand] = piece.strides(i)[dim];
    }
  }
  Operands operands = binding.operands();
  operands.data = data.data();
  Launch launch{operands,     dtypes.data(),        piece.numel(),  /*dense=*/false,
                piece.ndim(), piece.shape().data(), strides.data(), stream};
  for (const Stored& stored : binding.stored()) {
    if (stored.is_summed) {
      launch.summed |= uint64_t{1} << stored.operand;
      launch.partials = binding.sums()[stored.operand].numel();
    }
  }
  kernel.launch(launch);
}

void launch_on_device(const Kernel& kernel, const Binding& binding, bool dense) {
  const at::Tensor& output = binding.first_output();
  const c10::Device device = output.device();
  const c10::DeviceGuard guard(device);
  void* const stream = current_stream(device);
  std::optional<at::TensorIterator> iterator;
  const bool converts = binding.needs_conversion(kernel);
  if (converts || !dense) {
    iterator = binding.iterator();
  }
  if (!converts && binding.sums().empty() && (dense || iterator->is_contiguous())) {
    kernel.launch({binding.operands(), nullptr, output.numel(), true, 0, nullptr, nullptr, stream});
  } else if (iterator->can_use_32bit_indexing()) {
    launch_piece(kernel, binding, *iterator, stream);
  } else {
    // Each piece starts at a 64-bit offset, and is small enough for fast 32-bit division.
    for (const at::TensorIterator& piece : iterator->with_32bit_indexing()) {
      launch_piece(kernel, binding, piece, stream);
    }
  }
}

}  // namespace

void* current_stream(c10::Device device) {
  return device.is_cpu()
             ? nullptr
             : c10::impl::VirtualGuardImpl(device.type()).getStream(device).native_handle();
}

void check_readable(const Op& op, const Tensors& tensors) {
  for (const at::Tensor* tensor : tensors) {
    TORCH_CHECK_NOT_IMPLEMENTED(is_supported(tensor->scalar_type()), op.name,
                                ": formulas cannot read ", tensor->scalar_type(), " tensors");
  }
}

c10::SmallVector<Number, 4> attributes_of(const Op& op, Arguments arguments,
                                          c10::ScalarType dtype) {
  const Formula& formula = *op.formula;
  c10::SmallVector<Number, 4> numbers;
  for (const size_t position : formula.attributes) {
    const c10::IValue& value = arguments[position];
    numbers.push_back(formula.presence_attributes.has(position)
                          ? Number{0, 0, tensor_in(value) || is_number(value)}
                          : number_in(value));
  }
  for (const auto& [position, text] : formula.tests) {
    numbers.push_back({0, 0, arguments[position].toStringView() == text});
  }
  for (const size_t position : formula.models) {
    numbers.push_back({0, 0, static_cast<int64_t>(dtype_like(arguments[position], dtype))});
  }
  return numbers;
}

void execute(const Op& op, const Promotion& promotion, Arguments arguments,
             c10::ArrayRef<at::Tensor> outputs, bool dense, Sums sums) {
  const auto output = std::find_if(outputs.begin(), outputs.end(),
                                   [](const at::Tensor& tensor) { return tensor.defined(); });
  if (output == outputs.end() || output->numel() == 0) {
    return;
  }
  const Kernel& kernel = compiled_kernel(op, promotion.kernels, promotion.dtype);
  const Binding binding(op, promotion, arguments, outputs, sums);
  if (kernel.loop != nullptr) {
    loop_on_cpu(kernel, binding, dense, op.formula->cost);
  } else {
    launch_on_device(kernel, binding, dense);
  }
}

}  // namespace opwright
