#include "all_reduce.h"
