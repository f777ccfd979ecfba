// Python functions with a way into the dispatcher that is as cheap as a built-in op's.
#pragma once

#include <pybind11/pybind11.h>

#include "op.h"

namespace opwright {

// For the form that has this qualified name. It takes all the op's arguments by position, and
// `general` gets the calls with any unusual one.
pybind11::object make_entry_point(const Op& op, const std::string& name, pybind11::handle general);

// The same, with `out` in front. `deliver(out, results)` copies the results that are not yet there.
pybind11::object make_buffered_entry_point(const Op& op, pybind11::handle general,
                                           pybind11::handle deliver);

// None, one result, or a tuple of several.
pybind11::object wrap_results(Stack& stack);

}  // namespace opwright
