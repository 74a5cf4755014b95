#include "os/scratch.h"

#include <cerrno>
#include <filesystem>
#include <utility>

#include "base/fail.h"
#include "base/text.h"
#include "os/platform.h"
#include "os/positional.h"

namespace ckavg {

Scratch::Scratch() : folder_(environment({"TMPDIR"})) {
  if (folder_.empty()) folder_ = "/var/tmp";
}

uint64_t Scratch::reserve(uint64_t size) {
  const std::scoped_lock lock(mutex_);
  if (!file_) {
    file_ = os::open_unnamed_file(folder_);
    if (!file_) fail_system("make scratch space in", folder_, errno);
  }
  return std::exchange(size_, checked_add(size_, size));
}

uint64_t Scratch::free_space() const {
  std::error_code error;
  const std::filesystem::space_info space = std::filesystem::space(folder_, error);
  return error ? 0 : space.available;
}

void Scratch::read(uint64_t offset, std::span<char> out) const {
  read_fully(file_.get(), offset, out, folder_);
}

void Scratch::write(uint64_t offset, std::string_view bytes) const {
  write_fully(file_.get(), offset, bytes, folder_);
}

}  // namespace ckavg
