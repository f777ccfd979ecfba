#include "plan.h"

namespace opwright {
namespace {

constexpr size_t kMostPlans = 4096;

template <typename T>
void append(std::string& key, T value) {
  key.append(reinterpret_cast<const char*>(&value), sizeof(value));
}

bool describe(std::string& key, c10::SymIntArrayRef numbers) {
  key.append(reinterpret_cast<const char*>(numbers.data()), numbers.size() * sizeof(c10::SymInt));
  return std::none_of(numbers.begin(), numbers.end(),
                      [](auto& n) { return n.is_heap_allocated(); });
}

// Adds all that a shape function may read of `value`. False for a symbolic one.
bool describe(std::string& key, const c10::IValue& value) {
  if (const at::Tensor* tensor = tensor_in(value)) {
    append(key += 't', tensor->scalar_type());
    append(key, tensor->dim());
    return describe(key, tensor->sym_sizes());
  } else if (value.isInt()) {
    append(key += 'i', value.toInt());
  } else if (value.isDouble()) {
    append(key += 'd', value.toDouble());
  } else if (value.isBool()) {
    append(key += 'b', value.toBool());
  } else if (value.isString() || value.isDevice()) {
    const std::string text = value.isString() ? value.toStringRef() : value.toDevice().str();
    append(key += 's', text.size());
    key += text;
  } else if (value.isList()) {
    const Arguments items = value.toListRef();
    append(key += 'l', items.size());
    return std::all_of(items.begin(), items.end(), [&](auto& item) { return describe(key, item); });
  } else {
    key += 'n';
    return value.isNone() || value.isTensor();
  }
  return true;
}

}  // namespace

std::shared_ptr<const Plan> Planner::plan(Arguments arguments, c10::ScalarType dtype,
                                          bool is_fake) {
  std::string key;
  key.reserve(256);
  append(key, dtype);
  append(key, is_fake);
  bool has_key = remembers_;
  for (size_t position = 0; has_key && position < arguments.size(); ++position) {
    has_key = ignored_.has(position) || describe(key, arguments[position]);
    if (const at::Tensor* tensor = reads_strides_ ? tensor_in(arguments[position]) : nullptr) {
      append(key, tensor->is_cpu());
      has_key = has_key && describe(key, tensor->sym_strides());
    }
  }
  if (has_key) {
    const std::lock_guard<std::mutex> lock(mutex_);
    if (const auto found = known_.find(key); found != known_.end()) {
      return found->second;
    }
  }
  // No lock is held here, since Python needs the GIL.
  auto made = std::make_shared<const Plan>(infer_(arguments, dtype, is_fake));
  if (has_key && !(is_fake && made->is_dynamic)) {
    const std::lock_guard<std::mutex> lock(mutex_);
    if (known_.size() >= kMostPlans) {
      known_.clear();
    }
    known_.emplace(std::move(key), made);
  }
  return made;
}

}  // namespace opwright
