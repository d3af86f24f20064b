// What device code can use of <stdlib.h>, <stdio.h>, <string.h> and <assert.h>. NVRTC declares it all.
#pragma once
#include <stddef.h>

namespace std {
using ::abs; using ::labs; using ::llabs; using ::malloc; using ::free; using ::printf; using ::memcpy;
using ::memset;
}
