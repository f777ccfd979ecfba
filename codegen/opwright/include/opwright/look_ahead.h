// How far ahead of itself a CPU loop asks for memory. No result depends on it.
#pragma once

#include <c10/macros/Macros.h>

#include <cstdint>

namespace opwright::math {

// One core's own prefetcher leaves a tenth of its bandwidth unused, since it stops at each page.
inline constexpr int64_t kPageBytes = 4096;

#if defined(CPU_CAPABILITY_AVX512)
// On Zen 4, a loop that asks ahead is a tenth slower instead. The same build also runs on other
// processors, so this is decided when it loads.
static const int64_t kLookAhead =
    (__builtin_cpu_init(), __builtin_cpu_is("amdfam19h")) ? 0 : kPageBytes;
static const int64_t kElementwiseLookAhead = kLookAhead;
#else
inline constexpr int64_t kLookAhead = kPageBytes;
// With AVX2, a light formula ran up to a sixth slower if it asked for a whole page ahead.
inline constexpr int64_t kElementwiseLookAhead = 512;
#endif

C10_ALWAYS_INLINE void look_ahead(const void* place, int64_t bytes = kLookAhead) {
  __builtin_prefetch(static_cast<const char*>(place) + bytes);
}

}  // namespace opwright::math
