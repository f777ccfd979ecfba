// The calls that a Python kernel made to torch's dispatcher, to be made again without Python.
#pragma once

#include "op.h"

namespace opwright {

class Recording {
 public:
  // Runs `kernel`, and leaves its results in `results`.
  Recording(const Callback& kernel, Arguments arguments, c10::Device device, Stack& results);

  // False if the kernel's calls may depend on more than the shapes, dtypes and attributes.
  bool can_replay() const { return can_replay_; }
  c10::Device device() const { return device_; }
  Stack replay(Arguments arguments) const;

 private:
  class Recorder;

  // A constant, or one of the values so far: the arguments, and then the results of each step.
  struct Operand {
    std::optional<size_t> slot;
    c10::IValue constant;
    std::optional<std::vector<Operand>> items;  // of a list of tensors

    c10::IValue in(Arguments values) const;
  };

  struct Step {
    c10::OperatorHandle handle;
    std::vector<Operand> operands;
  };

  c10::Device device_;
  bool can_replay_ = true;
  std::vector<Step> steps_;
  std::vector<Operand> results_;
};

}  // namespace opwright
