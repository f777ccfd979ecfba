// The contract between the runtime and the kernel of a tensor formula.
#pragma once

#include <c10/util/FunctionRef.h>
#include <opwright/abi.h>

namespace opwright {

// Elements that lie `stride` bytes apart.
struct Run {
  void* data;
  int64_t stride;
  c10::ScalarType dtype;
};

// One of the dims that `...` stands for.
struct Dim {
  int64_t size;
  int64_t stride;
};

// One tensor of a call. Strides are in bytes.
struct Strided {
  char* data;              // null for an output that nobody wants
  const int64_t* strides;  // for each of its axes
  c10::ScalarType dtype;
  // Null if it has the dtype that the kernel declares for it.
  void (*convert)(Run target, Run source, int64_t count);
  // The dims of `...`, the fastest first. Null if one stride serves them all.
  const Dim* rest;
  int64_t rest_dims;
};

struct Threads {
  // How many there are. Inside `run`, it is 1.
  int64_t (*available)();
  // Calls `body(begin, end)` for runs of `count` tasks, on at most `most` threads.
  void (*run)(int64_t count, int64_t most, c10::function_ref<void(int64_t, int64_t)> body);
};

struct TensorCall {
  const Strided* operands;  // the outputs, and then the inputs
  const int64_t* sizes;     // for each axis
  const Number* attributes;
  Threads threads;
};

}  // namespace opwright
