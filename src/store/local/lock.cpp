#include "store/local/lock.h"

#include <fcntl.h>
#include <sys/file.h>

#include <cerrno>
#include <chrono>
#include <thread>

#include "base/fail.h"

namespace ckavg {

Descriptor lock_file(const std::filesystem::path& path, const std::function<void()>& waiting) {
  Descriptor lock = Descriptor::open(path, O_RDWR | O_CREAT);
  if (!lock) fail_system("create", path.native(), errno);
  while (::flock(lock.get(), LOCK_EX | LOCK_NB) != 0) {
    // Lustre may be mounted without locks. One caller at a time is then up to the user.
    if (errno == ENOSYS || errno == ENOLCK || errno == EOPNOTSUPP) break;
    if (errno != EWOULDBLOCK && errno != EINTR) fail_system("lock", path.native(), errno);
    waiting();
    std::this_thread::sleep_for(std::chrono::milliseconds(20));
  }
  return lock;
}

}  // namespace ckavg
