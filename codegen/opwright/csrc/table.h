// Reads an entry of a generated package's table.
#pragma once

#include <pybind11/pybind11.h>

#include "op.h"

namespace opwright {

// `entry` is a table.Op, and `binding` a binding.Binding.
std::unique_ptr<Op> read_op(pybind11::handle entry, pybind11::handle binding, const Op* backward);

}  // namespace opwright
