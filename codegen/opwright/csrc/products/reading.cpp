// Reads the plan of a call with matrix products from Python.
#include "callbacks.h"

namespace py = pybind11;

namespace opwright {
namespace {

using Axes = BlockPlan::Axes;

BlockPlan::Slot read_slot(py::handle given) {
  const py::object dtype = given.attr("dtype");
  return {given.attr("axes").cast<Axes>(),
          dtype.is_none() ? std::nullopt : std::optional(read_dtype(dtype)),
          given.attr("is_whole").cast<bool>(), given.attr("is_padded").cast<bool>()};
}

std::optional<BlockPlan::Use> read_use(py::handle given) {
  if (given.is_none()) {
    return std::nullopt;
  }
  return BlockPlan::Use{given.attr("slot").cast<int64_t>(), given.attr("axes").cast<Axes>()};
}

std::optional<BlockPlan::Result> read_give(py::handle given) {
  if (given.is_none()) {
    return std::nullopt;
  }
  const auto axes = [&](const char* name) { return Positions{given.attr(name).cast<uint64_t>()}; };
  return BlockPlan::Result{
      *read_use(given.attr("use")),
      read_dtype(given.attr("dtype")),
      axes("along"),
      axes("own"),
      axes("over"),
      read_enum<BlockPlan::Merge>(given.attr("merge"), {"sum", "mean", "product", "max", "min"})};
}

BlockPlan::Run read_run(py::handle given) {
  return {read_enum<BlockPlan::Kind>(given.attr("kind"), {"kernel", "product", "copy"}),
          op_in(given.attr("op")),
          read_each(read_use, given.attr("takes")),
          read_each(read_give, given.attr("gives")),
          given.attr("facts").cast<std::vector<std::pair<bool, int64_t>>>(),
          given.attr("is_trimmed").cast<bool>()};
}

BlockPlan::Pass read_pass(py::handle given) {
  return {given[py::int_(0)].cast<Axes>(), read_each(read_run, given[py::int_(1)])};
}

}  // namespace

BlockPlan read_block_plan(py::handle given) {
  return {given.attr("block").cast<std::vector<int64_t>>(),
          read_each(read_slot, given.attr("slots")),
          read_each(read_pass, given.attr("passes")),
          given.attr("triangle").cast<std::optional<std::array<int64_t, 3>>>(),
          given.attr("sized").cast<std::vector<std::pair<size_t, int64_t>>>(),
          given.attr("rest").cast<int64_t>(),
          given.attr("run").cast<int64_t>()};
}

}  // namespace opwright
