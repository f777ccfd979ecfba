#include <ATen/Parallel.h>
#include <ATen/core/Tensor.h>

#include <algorithm>
#include <cstring>

namespace kernels {

template <typename Stored, typename T>
void write_rows(const at::Tensor& cache, const at::Tensor& rows, const int64_t* slots,
                float scale) {
  const int64_t tokens = rows.size(0), heads = rows.size(1), width = rows.size(2);
  const int64_t slot_step = cache.stride(0), head_step = cache.stride(1), step = cache.stride(2);
  const T* const sources = rows.const_data_ptr<T>();
  Stored* const targets = cache.data_ptr<Stored>();
  const bool is_one_run = std::is_same_v<Stored, T> && step == 1 && head_step == width;
  // Each thread takes whole heads, so that the last of two tokens with one slot wins.
  const int64_t grain = (1 << 15) / std::max<int64_t>(1, tokens * width);
  at::parallel_for(0, heads, grain, [&](int64_t first, int64_t end) {
    for (int64_t token = 0; token < tokens; ++token) {
      for (int64_t head = first; head < end && slots[token] >= 0; ++head) {
        const T* source = sources + (token * heads + head) * width;
        Stored* target = targets + slots[token] * slot_step + head * head_step;
        if (is_one_run) {
          std::memcpy(static_cast<void*>(target), source, (end - head) * width * sizeof(T));
          break;
        }
        for (int64_t i = 0; i < width; ++i) {
          if constexpr (std::is_same_v<Stored, T>) {
            target[i * step] = source[i];
          } else {
            target[i * step] = std::clamp(static_cast<float>(source[i]) / scale, -448.0f, 448.0f);
          }
        }
      }
    }
  });
}

template <typename T>
void write_cache(at::Tensor& key_cache, at::Tensor& value_cache, const at::Tensor& key,
                 const at::Tensor& value, const at::Tensor& slot, double key_scale,
                 double value_scale) {
  const int64_t* slots = slot.const_data_ptr<int64_t>();
  for (int64_t token = 0; token < slot.numel(); ++token) {
    TORCH_CHECK_INDEX(slots[token] < key_cache.size(0), "write_cache: there is no slot ",
                      slots[token]);
  }
  const bool is_fp8 = key_cache.scalar_type() == at::kFloat8_e4m3fn;
  const auto write = is_fp8 ? write_rows<c10::Float8_e4m3fn, T> : write_rows<T, T>;
  write(key_cache, key, slots, key_scale);
  write(value_cache, value, slots, value_scale);
}

}  // namespace kernels
