#if defined(__x86_64__)
#define EHAT_LANES 16
#define EHAT_TABLE kAvx512Bf16Kernels
#define EHAT_TARGET "fma,avx512f,avx512bw,avx512dq,avx512vl,avx512bf16"
#define EHAT_BF16_DOT
#include "kernels.h"
#endif
