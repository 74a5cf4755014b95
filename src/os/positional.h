// pread and pwrite, repeated until all the bytes are transferred. `label` names the file in errors.
#pragma once

#include <cstdint>
#include <span>
#include <string_view>

namespace ckavg {

void read_fully(int descriptor, uint64_t offset, std::span<char> out, std::string_view label);
void write_fully(int descriptor, uint64_t offset, std::string_view bytes, std::string_view label);

}  // namespace ckavg
