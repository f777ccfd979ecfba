// What stands between these, the first part of the runtime exports for the second. See
// second_part.h. clang would ignore an attribute of the namespace.
#pragma once

#define OPWRIGHT_BEGIN_SHARED _Pragma("GCC visibility push(default)")
#define OPWRIGHT_END_SHARED _Pragma("GCC visibility pop")
