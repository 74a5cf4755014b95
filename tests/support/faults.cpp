// Preloaded into ckavg by the tests, to disturb one of its calls to the filesystem.
//
//   FAULT_CALLS   the calls to count, such as "pwrite,fsync"
//   FAULT_AT      which of them to disturb, from 1
//   FAULT         "errno:N" fails it, "signal:N" raises that signal before it, and
//                 "shell:COMMAND" runs that before it. "short" cuts every read and write short, and
//                 interrupts some.
//   FAULT_MARK    a file that is created when the fault happens
//   FAULT_NO_SWAP makes renameat2 refuse, as on a network filesystem
//   FAULT_NO_LOCKS makes every flock succeed, as on a machine that does not see the others' locks
//   FAULT_WAIT    makes every read wait that many microseconds, as on a network filesystem
//   FAULT_TALLY   a file to which every pread appends one byte
//   FAULT_SHARES  makes FICLONERANGE work as on XFS, by copying, and creates FAULT_MARK
//   FAULT_NFS     makes statfs say that the filesystem is NFS

#undef _FORTIFY_SOURCE

#include <dlfcn.h>
#include <fcntl.h>
#include <linux/fs.h>
#include <sys/syscall.h>
#include <sys/vfs.h>
#include <unistd.h>

#include <atomic>
#include <cerrno>
#include <csignal>
#include <cstdio>
#include <cstdlib>
#include <string>
#include <string_view>

namespace {

std::string_view setting(const char* name) {
  const char* value = std::getenv(name);
  return value == nullptr ? "" : value;
}

int number_in(std::string_view text) {
  return std::stoi(std::string(text.substr(text.find(':') + 1)));
}

// True if this call is to fail, with errno set.
bool disturbed(const std::string& call) {
  static std::atomic<int> count = 0;
  const std::string counted = ',' + std::string(setting("FAULT_CALLS")) + ',';
  if (counted.find(',' + call + ',') == std::string::npos) return false;
  if (++count != number_in(setting("FAULT_AT"))) return false;
  ::close(::creat(std::string(setting("FAULT_MARK")).c_str(), 0666));
  const std::string_view fault = setting("FAULT");
  if (fault.starts_with("shell:")) {
    ::unsetenv("LD_PRELOAD");
    // NOLINTNEXTLINE(bugprone-command-processor): the command is the test's own.
    if (std::system(fault.substr(6).data()) != 0) std::abort();
    return false;
  }
  if (fault.starts_with("signal:")) return std::raise(number_in(fault)) != 0;
  errno = number_in(fault);
  return true;
}

template <typename Result, typename... Args>
Result forward(const char* name, Args... args) {
  if (disturbed(name)) return -1;
  return reinterpret_cast<Result (*)(Args...)>(::dlsym(RTLD_NEXT, name))(args...);
}

template <typename Data>
ssize_t transfer(const char* name, int descriptor, Data* data, size_t size, off_t offset) {
  static std::atomic<int> count = 0;
  if (setting("FAULT") == "short") {
    errno = EINTR;
    if (++count % 3 == 0) return -1;
    size = (size + 2) / 3;
  }
  return forward<ssize_t>(name, descriptor, data, size, offset);
}

int examine(const char* path, void* status, int flags) {
  if (disturbed("stat")) return -1;
  return static_cast<int>(::syscall(SYS_newfstatat, AT_FDCWD, path, status, flags));
}

}  // namespace

// Under other names, since libc's headers may define these inline. Before glibc 2.33, stat is
// __xstat.
int open_file(const char* path, int flags, mode_t mode) __asm__("open");
int new_stat(const char* path, void* status) __asm__("stat");
int new_lstat(const char* path, void* status) __asm__("lstat");
int old_stat(int version, const char* path, void* status) __asm__("__xstat");
int old_lstat(int version, const char* path, void* status) __asm__("__lxstat");
int lock_file(int descriptor, int operation) __asm__("flock");
int control(int descriptor, unsigned long request, void* argument) __asm__("ioctl");

int control(int descriptor, unsigned long request, void* argument) {
  if (request != FICLONERANGE || setting("FAULT_SHARES").empty()) {
    return static_cast<int>(::syscall(SYS_ioctl, descriptor, request, argument));
  }
  const auto [from, offset, size, to] = *static_cast<const file_clone_range*>(argument);
  if ((offset | size | to) % 4096 != 0) std::abort();
  std::string bytes(size, '\0');
  ::close(::creat(std::string(setting("FAULT_MARK")).c_str(), 0666));
  const bool has_copied = ::syscall(SYS_pread64, from, bytes.data(), size, offset) > 0 &&
                          ::syscall(SYS_pwrite64, descriptor, bytes.data(), size, to) > 0;
  return has_copied ? 0 : -1;
}
int lock_file(int descriptor, int operation) {
  return setting("FAULT_NO_LOCKS").empty() ? forward<int>("flock", descriptor, operation) : 0;
}
int open_file(const char* path, int flags, mode_t mode) {
  if (disturbed("open")) return -1;
  return ::openat(AT_FDCWD, path, flags, mode);
}
int new_stat(const char* path, void* status) { return examine(path, status, 0); }
int new_lstat(const char* path, void* status) { return examine(path, status, AT_SYMLINK_NOFOLLOW); }
int old_stat(int /*version*/, const char* path, void* status) { return new_stat(path, status); }
int old_lstat(int /*version*/, const char* path, void* status) { return new_lstat(path, status); }

// NOLINTBEGIN(readability-inconsistent-declaration-parameter-name): libc's names are reserved.
extern "C" {

ssize_t pread(int descriptor, void* data, size_t size, off_t offset) {
  const auto wait =
      static_cast<useconds_t>(std::strtoul(setting("FAULT_WAIT").data(), nullptr, 10));
  if (wait > 0) ::usleep(wait);
  if (!setting("FAULT_TALLY").empty()) {
    const int tally = ::openat(AT_FDCWD, setting("FAULT_TALLY").data(), O_WRONLY | O_APPEND);
    if (::syscall(SYS_write, tally, ".", 1) != 1) std::abort();
    ::syscall(SYS_close, tally);
  }
  return transfer("pread", descriptor, data, size, offset);
}
ssize_t pwrite(int descriptor, const void* data, size_t size, off_t offset) {
  return transfer("pwrite", descriptor, data, size, offset);
}
int fallocate(int descriptor, int mode, off_t offset, off_t size) {
  return forward<int>("fallocate", descriptor, mode, offset, size);
}
int close(int descriptor) { return forward<int>("close", descriptor); }
int link(const char* from, const char* to) noexcept { return forward<int>("link", from, to); }
int fsync(int descriptor) { return forward<int>("fsync", descriptor); }
int mkdir(const char* path, mode_t mode) noexcept { return forward<int>("mkdir", path, mode); }
int remove(const char* path) noexcept { return forward<int>("remove", path); }
int unlinkat(int folder, const char* path, int flags) noexcept {
  return forward<int>("unlinkat", folder, path, flags);
}
int rmdir(const char* path) noexcept { return forward<int>("rmdir", path); }
int statfs(const char* path, struct statfs* about) noexcept {
  const int result = forward<int>("statfs", path, about);
  if (!setting("FAULT_NFS").empty()) about->f_type = 0x6969;
  return result;
}
int rename(const char* from, const char* to) noexcept { return forward<int>("rename", from, to); }
int renameat2(int from_folder, const char* from, int to_folder, const char* to,
              unsigned flags) noexcept {
  errno = EINVAL;
  if (!setting("FAULT_NO_SWAP").empty()) return -1;
  return forward<int>("renameat2", from_folder, from, to_folder, to, flags);
}
}
// NOLINTEND(readability-inconsistent-declaration-parameter-name)
