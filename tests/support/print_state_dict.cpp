// Prints each tensor that load_state_dict finds, with its sum, for tests in other environments.

#include <iostream>

#include "ckavg/libtorch.h"

int main(int /*argc*/, char** argv) {
  for (const auto& item : ckavg::load_state_dict(argv[1])) {
    std::cout << item.key() << ' ' << item.value().to(at::kDouble).sum().item<double>() << '\n';
  }
}
