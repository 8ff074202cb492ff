# The C++ kernels without Python. The root Makefile's `fuzz` targets come here.
FIRST ?= 0
SEEDS ?= 6000
BUILD := ../../build/native
FLAGS := -std=c++17 -fopenmp -ffp-contract=fast -fno-math-errno -Wall -Wextra -Werror -MMD -MP
OBJECTS := fuzz.o plan.o plan_backward.o runtime.o
SETS := $(notdir $(patsubst %.cpp,%.o,$(wildcard ../../csrc/cpu/isa_*.cpp)))
VPATH := ../../csrc/cpu

sanitized_CXX = $(CXX) -O1 -g1 -fsanitize=address,undefined -fno-sanitize-recover=all
emulated_CXX = $(sanitized_CXX) -DEHAT_EMULATED -mavx2 -mfma -mf16c -Wno-psabi
neon_CXX = aarch64-linux-gnu-g++ -O3
neon_RUN = qemu-aarch64 -L /usr/aarch64-linux-gnu

.PHONY: sanitized emulated neon
sanitized emulated neon: %: $(BUILD)/%/fuzz
	$($@_RUN) $< $(FIRST) $(SEEDS)

define rules
$(BUILD)/$1/fuzz: $(addprefix $(BUILD)/$1/,$(OBJECTS) $(SETS))
	$($1_CXX) -fopenmp -pthread $$^ -o $$@
$(BUILD)/$1/%.o: %.cpp Makefile
	@mkdir -p $$(@D)
	$($1_CXX) $(FLAGS) -c $$< -o $$@
endef
$(foreach build,sanitized emulated neon,$(eval $(call rules,$(build))))
$(BUILD)/emulated/fuzz: $(BUILD)/emulated/emulated_avx512.o

-include $(wildcard $(BUILD)/*/*.d)
