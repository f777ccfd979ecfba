// The dispatch keys of autocast, with their devices.
#pragma once

#include "op.h"

namespace opwright {

inline c10::ArrayRef<std::pair<c10::DispatchKey, c10::DeviceType>> autocast_keys() {
  using Key = c10::DispatchKey;
  static constexpr std::pair<Key, c10::DeviceType> kKeys[] = {
      {Key::AutocastCPU, at::kCPU},   {Key::AutocastCUDA, at::kCUDA},
      {Key::AutocastXPU, at::kXPU},   {Key::AutocastMPS, at::kMPS},
      {Key::AutocastHPU, at::kHPU},   {Key::AutocastXLA, at::kXLA},
      {Key::AutocastIPU, at::kIPU},   {Key::AutocastMTIA, at::kMTIA},
      {Key::AutocastMAIA, at::kMAIA}, {Key::AutocastPrivateUse1, at::kPrivateUse1}};
  return kKeys;
}

}  // namespace opwright
