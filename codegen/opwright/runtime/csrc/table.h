// Reads an entry of a generated package's table.
#pragma once

#include <pybind11/pybind11.h>

#include "op.h"

namespace opwright {

// `entry` is a table.Op, and `overloads` has the (name, overload name) of each of its schemas.
// `load_kernels(device)` returns the address of a KernelList.
std::unique_ptr<Op> read_op(pybind11::handle entry, pybind11::handle overloads, const Op* backward,
                            pybind11::handle load_kernels);

}  // namespace opwright
