// The driver of elementwise kernels.
#include <c10/core/DeviceGuard.h>
#include <c10/core/impl/VirtualGuardImpl.h>

#include <deque>
#include <map>

#include "formula/binding.h"
#include "formula/calls.h"
#include "formula/grid.h"

namespace opwright {
namespace {

// Below this many elements, threads cost more than they save, however dear the formula.
constexpr int64_t kSmallestGrain = 4096;

int64_t grain_of(const Op& op) {
  return std::max(at::internal::GRAIN_SIZE / op.formula->cost, kSmallestGrain);
}

// A call on the CPU, of which any thread can take any run of elements.
class CpuLoop {
 public:
  CpuLoop(const Kernel& kernel, Binding& binding, bool dense) : kernel_(kernel), binding_(binding) {
    if (!dense || binding.needs_conversion(kernel)) {
      binding.find_converters(kernel);
      grid_.emplace(binding.tensors());
    }
  }

  void operator()(int64_t begin, int64_t end) const {
    Operands operands = binding_.operands();
    if (!grid_) {
      const auto data = binding_.data_from(begin);
      operands.data = data.data();
      return kernel_.loop(operands, {end - begin});
    }
    grid_->run(begin, end, [&](char** data, const int64_t* strides, int64_t columns, int64_t rows) {
      run_staged(kernel_, operands, binding_.num_operands(), binding_.stored(),
                 binding_.for_this_thread(data).data(), strides, columns, rows);
    });
  }

 private:
  const Kernel& kernel_;
  const Binding& binding_;
  std::optional<Grid> grid_;
};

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
  const bool converts = !binding.has_dense_dtypes(kernel);
  if (converts || !dense) {
    iterator = binding.iterator();
  }
  if (!converts && binding.sums().empty() && (dense || iterator->is_contiguous())) {
    kernel.launch(binding.dense_launch(kernel, stream));
  } else if (iterator->can_use_32bit_indexing()) {
    launch_piece(kernel, binding, *iterator, stream);
  } else {
    // Each piece starts at a 64-bit offset, and is small enough for fast 32-bit division.
    for (const at::TensorIterator& piece : iterator->with_32bit_indexing()) {
      launch_piece(kernel, binding, piece, stream);
    }
  }
}

// Nothing unless the call can share a launch: each operand lies as the output does, or is one
// element.
std::optional<Launch> shared_launch(const Kernel& kernel, const Binding& binding) {
  const at::Tensor& output = binding.first_output();
  Launch launch = binding.dense_launch(kernel, nullptr);
  bool fits = output.is_non_overlapping_and_dense() && binding.has_dense_dtypes(kernel);
  for (size_t i = 0; i < binding.stored().size(); ++i) {
    const at::Tensor& tensor = *binding.tensors()[i];
    if (tensor.numel() < output.numel()) {
      fits &= tensor.numel() == 1;
      launch.repeated |= uint64_t{1} << binding.stored()[i].operand;
    } else if (!tensor.is_contiguous() || !output.is_contiguous()) {
      fits &= tensor.sizes() == output.sizes() && tensor.strides() == output.strides();
    }
  }
  return fits ? std::optional(launch) : std::nullopt;
}

}  // namespace

void* current_stream(c10::Device device) {
  return device.is_cpu()
             ? nullptr
             : c10::impl::VirtualGuardImpl(device.type()).getStream(device).native_handle();
}

c10::SmallVector<Number, 4> attributes_of(const Op& op, Arguments arguments,
                                          c10::ScalarType dtype) {
  c10::SmallVector<Number, 4> numbers;
  for (const auto& [position, reads, text] : op.formula->attributes) {
    const c10::IValue& value = arguments[position];
    if (reads == Attribute::Reads::Value) {
      numbers.push_back(number_in(value));
    } else if (reads == Attribute::Reads::Dtype) {
      numbers.push_back({0, 0, static_cast<int64_t>(dtype_like(value, dtype))});
    } else if (reads == Attribute::Reads::Choice) {
      numbers.push_back({0, 0, static_cast<int64_t>(dtype_chosen(value, dtype))});
    } else if (reads == Attribute::Reads::Matches) {
      numbers.push_back({0, 0, is_given(value) && value.toStringView() == text});
    } else {
      numbers.push_back({0, 0, is_given(value)});
    }
  }
  return numbers;
}

void run_elementwise(const Op& op, Arguments arguments, const Prepared& call, Sums sums) {
  const Kernel& kernel = kernel_of(op, call.promotion);
  Binding binding(op, arguments, call, sums);
  if (kernel.loop != nullptr) {
    on_threads(binding.first_output().numel(), grain_of(op), CpuLoop(kernel, binding, call.dense));
  } else {
    launch_on_device(kernel, binding, call.dense);
  }
}

void execute_together(const Op& op, c10::ArrayRef<Stack> arguments, std::vector<Prepared>& calls) {
  std::deque<Binding> bindings;
  std::vector<CpuLoop> loops;
  std::vector<int64_t> starts{0};  // of each loop among the elements of all, and the end
  std::map<std::tuple<const Kernel*, c10::DeviceType, c10::DeviceIndex, bool>, std::vector<Launch>>
      shared;
  for (size_t i = 0; i < calls.size(); ++i) {
    const auto& [promotion, device, outputs, dense, plan, reductions] = calls[i];
    if (promotion.needs_exact_form || !has_work(calls[i])) {
      execute(op, arguments[i], calls[i], /*in_place=*/false);  // any targets are the outputs
      continue;
    }
    const Kernel& kernel = kernel_of(op, promotion);
    Binding& binding = bindings.emplace_back(op, arguments[i], calls[i]);
    if (kernel.loop != nullptr) {
      loops.emplace_back(kernel, binding, dense);
      starts.push_back(starts.back() + binding.first_output().numel());
    } else if (const std::optional<Launch> launch = shared_launch(kernel, binding)) {
      shared[{&kernel, device.type(), device.index(), launch->dtypes != nullptr}].push_back(
          *launch);
    } else {
      launch_on_device(kernel, binding, dense);
    }
  }
  for (const auto& [key, launches] : shared) {
    const auto [kernel, type, index, is_mixed] = key;
    const c10::DeviceGuard guard(c10::Device(type, index));
    kernel->launch_together(launches.data(), launches.size(), current_stream({type, index}));
  }
  on_threads(starts.back(), grain_of(op), [&](int64_t begin, int64_t end) {
    size_t loop = std::upper_bound(starts.begin(), starts.end(), begin) - starts.begin() - 1;
    for (; begin < end; begin = starts[++loop]) {
      loops[loop](begin - starts[loop], std::min(end, starts[loop + 1]) - starts[loop]);
    }
  });
}

}  // namespace opwright
