/* What both the driver and the interpreter start from. */
#pragma once

#include "../common.h"

#pragma GCC visibility push(default)
#include <cuda.h>
#pragma GCC visibility pop
