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

// One axis of a tensor. Its stride is in bytes.
struct Axis {
  int64_t stride;
  // Whether the elements along it are adjacent, and have the dtype that the kernel declares.
  bool is_dense;
  c10::ScalarType dtype;
  // Null if that is the declared dtype.
  void (*convert)(Run target, Run source, int64_t count) = nullptr;
  // For a `...` whose dims no one stride serves: those dims, the fastest first.
  const Dim* dims = nullptr;
  int64_t num_dims = 0;
};

// An absent tensor reads zeros with a stride of 0. It `is_dense` along axes of up to this size.
inline constexpr int64_t kMostDenseZeros = 1 << 19;

// One tensor of a call. One with no axis has one entry in `axes` all the same, for its dtype.
struct Strided {
  char* data;  // null for an output that nobody wants
  const Axis* axes;
  int64_t sample_stride = 0;  // in bytes, along the batch of `vmap`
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

// The positions of a scatter's terms, and room for them sorted: where the terms of each of `size`
// positions start, where the last ones end, and then the numbers of the terms.
struct Sorting {
  int64_t *positions, *groups;
  int64_t count, size;
  int64_t positions_a_sample, groups_a_sample;
};

// For each sample, `rows` of `size` keys. The positions of the `count` largest go behind them, in
// order. Of equal keys, which only `may_tie` allows, the first comes first.
struct Selection {
  int64_t* keys;
  int64_t rows, size, count;
  int64_t keys_a_row, keys_a_sample;
  bool may_tie;
};

struct Device {
  void* stream;
  // Of `vmap`. Each launch serves them all.
  int64_t samples;
  // Memory with no values yet, which stays valid for all that the call puts on the stream.
  c10::function_ref<void*(int64_t bytes)> allocate;
  c10::function_ref<void(const Sorting&)> sort;
  c10::function_ref<void(const Selection&)> select;
};

}  // namespace opwright
