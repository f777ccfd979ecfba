#include "second_part.h"

extern "C" [[gnu::visibility("default")]] const opwright::SecondPart* opwright_second_part() {
#define OPWRIGHT_ADDRESS(name) &opwright::name,
  static constexpr opwright::SecondPart kPart{OPWRIGHT_FOR_EACH_LATER_FUNCTION(OPWRIGHT_ADDRESS)};
#undef OPWRIGHT_ADDRESS
  return &kPart;
}
