// What the runtime's Python module makes from a package's table: ops, and functions that call them.
#pragma once

#include <pybind11/pybind11.h>

#include "op.h"

namespace opwright {

// `entry` is a table.Op, and `binding` a binding.Binding.
std::unique_ptr<Op> read_op(pybind11::handle entry, pybind11::handle binding, const Op* backward);

// For the form that has this qualified name. It takes all the op's arguments by position, and
// `general` gets the calls with any unusual one.
pybind11::object make_entry_point(const Op& op, const std::string& name, pybind11::handle general);

// The same, with `out` in front. `deliver(out, results)` copies the results that are not yet there.
pybind11::object make_buffered_entry_point(const Op& op, pybind11::handle general,
                                           pybind11::handle deliver);

// None, one result, or a tuple of several.
pybind11::object wrap_results(Stack& stack);

}  // namespace opwright
