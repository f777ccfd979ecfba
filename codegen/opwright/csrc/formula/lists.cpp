// A formula over lists: its item op holds for each position of them.
#include <unordered_set>

#include "formula/calls.h"
#include "tensors/overlap.h"
#include "transforms/inplace.h"

namespace opwright {
namespace {

// The arguments of the item op at each position. An optional list that is empty counts as absent.
std::vector<Stack> positions_of(const Op& op, Arguments arguments) {
  std::optional<size_t> first;
  for (size_t at = 0; at < arguments.size(); ++at) {
    if (arguments[at].isList() && !(op.is_optional(at) && arguments[at].toListRef().empty())) {
      const size_t length = arguments[at].toListRef().size();
      const size_t wanted = arguments[first.emplace(first.value_or(at))].toListRef().size();
      TORCH_CHECK(length == wanted, op.name, ": the lists must have the same length, but `",
                  op.argument_name(*first), "` has ", wanted, " item(s) and `",
                  op.argument_name(at), "` has ", length);
    }
  }
  std::vector<Stack> positions(first ? arguments[*first].toListRef().size() : 0);
  for (size_t position = 0; position < positions.size(); ++position) {
    positions[position].reserve(arguments.size());
    for (const c10::IValue& value : arguments) {
      positions[position].push_back(!value.isList()             ? value
                                    : value.toListRef().empty() ? c10::IValue()
                                                                : value.toListRef()[position]);
    }
  }
  return positions;
}

template <typename Step>
void at_each_position(const Op& op, size_t count, const Step& step) {
  for (size_t position = 0; position < count; ++position) {
    try {
      step(position);
    } catch (c10::Error& error) {
      error.add_context(c10::str("at position ", position, " of the lists of ", op.name));
      throw;
    }
  }
}

// `result(position, output)` gives a tensor that is no target.
template <typename Result>
void finish_with_lists(const Call& call, size_t count, const Result& result) {
  Stack lists;
  for (size_t output = 0; output < call.op.num_outputs(); ++output) {
    if (call.in_place() && call.op.targets[output]) {
      lists.push_back(call.arguments()[*call.op.targets[output]]);
      continue;
    }
    c10::List<at::Tensor> list;
    for (size_t position = 0; position < count; ++position) {
      list.push_back(result(position, output));
    }
    lists.emplace_back(std::move(list));
  }
  call.finish(lists);
}

// A wrapper such as a DTensor has no addresses to compare. So whatever is read from the storage of
// a written one is copied, since an earlier position may change it.
void separate_wrappers(const Call& call) {
  const auto memory_of = [](const at::Tensor& tensor) -> const void* {
    if (tensor.has_storage()) {
      return tensor.storage().unsafeGetStorageImpl();
    }
    return tensor.unsafeGetTensorImpl();
  };
  std::unordered_set<const void*> written;
  for (const at::Tensor& tensor : call.in_place() ? written_tensors(call) : Written()) {
    if (!has_own_memory(*tensor.unsafeGetTensorImpl())) {
      written.insert(memory_of(tensor));
    }
  }
  for (const size_t position : call.op.operands) {
    if (!written.empty() && !call.op.written.has(position)) {
      replace_tensors(
          torch::jit::peek(call.stack, position, call.num_arguments()),
          [&](auto& each) { return written.count(memory_of(each)) ? each.clone() : each; });
    }
  }
}

}  // namespace

void run_over_lists(const Call& call) {
  separate_written(call);
  const Op& item = *call.op.item;
  const std::vector<Stack> positions = positions_of(call.op, call.arguments());
  std::vector<Prepared> calls;
  calls.reserve(positions.size());
  at_each_position(call.op, positions.size(), [&](size_t at) {
    calls.push_back(prepare(item, positions[at], call.in_place()));
  });
  if (item.is_elementwise()) {
    execute_together(item, positions, calls);
  } else {
    at_each_position(call.op, positions.size(),
                     [&](size_t at) { execute(item, positions[at], calls[at], call.in_place()); });
  }
  finish_with_lists(call, calls.size(),
                    [&](size_t at, size_t output) { return calls[at].outputs[output]; });
}

// For autograd and vmap, which know the item op.
void run_item_by_item(const Call& call) {
  separate_written(call);
  separate_wrappers(call);
  const Form form = call.in_place() && !call.op.mutates() ? Form::InPlace : call.form;
  std::vector<Stack> positions = positions_of(call.op, call.arguments());
  at_each_position(call.op, positions.size(),
                   [&](size_t at) { call.op.item->call(positions[at], form); });
  finish_with_lists(call, positions.size(),
                    [&](size_t at, size_t output) { return positions[at][output].toTensor(); });
}

}  // namespace opwright
