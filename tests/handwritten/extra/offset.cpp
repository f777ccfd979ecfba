#include <offset.h>

#include <cstring>

double offset() { return std::strlen(GREETING); }
