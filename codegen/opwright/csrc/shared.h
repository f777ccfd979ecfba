// Marks what the first part of the runtime exports for the second. See second_part.h.
#pragma once

#define OPWRIGHT_SHARED [[gnu::visibility("default")]]
