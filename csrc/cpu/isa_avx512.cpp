#if defined(__x86_64__)
#define EHAT_LANES 16
#define EHAT_TABLE kAvx512Kernels
#define EHAT_TARGET "fma,avx512f,avx512bw,avx512dq,avx512vl"
#include "kernels.h"
#endif
