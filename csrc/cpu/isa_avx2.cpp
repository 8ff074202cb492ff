#if defined(__x86_64__)
#define EHAT_LANES 8
#define EHAT_TABLE kAvx2Kernels
#define EHAT_TARGET "avx2,fma,f16c"
#include "kernels.h"
#endif
