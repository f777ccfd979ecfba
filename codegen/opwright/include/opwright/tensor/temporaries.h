// The memory in which a kernel holds values of its own.
#pragma once

#include <opwright/tensor/memory.h>

#include <new>

namespace opwright::tensor {

// Memory with no values yet. A short row's is on the stack.
template <typename T>
class Buffer {
 public:
  explicit Buffer(int64_t count) : bytes_(count * sizeof(T)) {
    data_ = static_cast<T*>(bytes_ > sizeof(near_) ? ::operator new(bytes_, kAlignment) : near_);
  }
  Buffer(const Buffer&) = delete;
  ~Buffer() {
    if (bytes_ > sizeof(near_)) {
      ::operator delete(data_, kAlignment);
    }
  }

  T* data() const { return data_; }

 private:
  static constexpr std::align_val_t kAlignment{64};
  size_t bytes_;
  T* data_;
  alignas(64) char near_[16384];
};

// Holds a result that the kernel reads again, with its last axis fastest. An empty axis has room
// for one position, since an index that is not used is still read.
template <typename Real, typename T, int kAxes, int kCopies = 1>
class Temporary {
 public:
  template <typename... Sizes>
  C10_ALWAYS_INLINE explicit Temporary(Sizes... sizes)
      : count_((1 * ... * (sizes > 0 ? sizes : 1))), buffer_(kCopies * count_) {
    const int64_t listed[] = {sizes...};
    int64_t stride = sizeof(T);
    for (int axis = kAxes - 1; axis >= 0; stride *= listed[axis--]) {
      axes_[axis] = {stride, stride == sizeof(T), kDType<T>};
    }
  }

  C10_ALWAYS_INLINE Tensor<Real, T, kAxes> view() const {
    return Tensor<Real, T, kAxes>({reinterpret_cast<char*>(buffer_.data()), axes_});
  }

 protected:
  int64_t count_;
  Axis axes_[kAxes];
  Buffer<T> buffer_;
};

}  // namespace opwright::tensor
