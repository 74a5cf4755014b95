#include "engine/kernels.h"

#include <cstdlib>

#include "base/fail.h"
#include "base/text.h"

namespace ckavg {

// Each table comes from kernels_vec.cpp, compiled for a different instruction set.
extern const Kernels kDefaultKernels;
extern const Kernels kAvx2Kernels;
extern const Kernels kAvx512Kernels;

std::vector<const Kernels*> available_kernels() {
  std::vector<const Kernels*> kernels = {&kDefaultKernels};
#ifdef __x86_64__
  if (__builtin_cpu_supports("avx2") && __builtin_cpu_supports("fma") &&
      __builtin_cpu_supports("f16c")) {
    kernels.push_back(&kAvx2Kernels);
    if (__builtin_cpu_supports("avx512f") && __builtin_cpu_supports("avx512bw") &&
        __builtin_cpu_supports("avx512vl") && __builtin_cpu_supports("avx512dq")) {
      kernels.push_back(&kAvx512Kernels);
    }
  }
#endif
  return kernels;
}

const Kernels& chosen_kernels() {
  const std::vector<const Kernels*> available = available_kernels();
  const char* wanted = std::getenv("CKAVG_KERNEL");
  if (wanted == nullptr || *wanted == '\0') return *available.back();
  std::vector<std::string> names;
  for (const Kernels* kernels : available) {
    if (kernels->name == wanted) return *kernels;
    names.emplace_back(kernels->name);
  }
  fail(ErrorKind::usage, "CKAVG_KERNEL is {}, but this machine runs only: {}", quote(wanted),
       join(names, ", "));
}

}  // namespace ckavg
