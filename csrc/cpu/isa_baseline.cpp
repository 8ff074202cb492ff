// What every processor of the architecture has: NEON on Arm, SSE2 on x86.
#define EHAT_LANES 4
#define EHAT_TABLE kBaselineKernels
#include "kernels.h"
