#include "os/process.h"

#include <fcntl.h>
#include <poll.h>
#include <spawn.h>
#include <sys/wait.h>
#include <unistd.h>

#include <array>
#include <cerrno>
#include <chrono>
#include <csignal>
#include <system_error>
#include <thread>

#include "base/fail.h"
#include "base/text.h"
#include "os/descriptor.h"
#include "os/platform.h"

namespace ckavg {
namespace {

using Clock = std::chrono::steady_clock;

struct Pipe {
  Descriptor ours;
  Descriptor theirs;

  void open() {
    std::array<Descriptor, 2> ends = os::open_pipe();
    if (!ends[0]) fail_system("create", "a pipe", errno);
    ours = std::move(ends[0]);
    theirs = std::move(ends[1]);
  }
};

// A child process, which is killed on destruction if it is still running. The child leads its own
// process group, so that the processes that it starts are killed too.
class Child {
 public:
  Child(std::vector<std::string> command, int output, int errors) {
    std::vector<char*> argv;
    for (std::string& word : command) argv.push_back(word.data());
    argv.push_back(nullptr);
    posix_spawn_file_actions_t actions;
    ::posix_spawn_file_actions_init(&actions);
    ::posix_spawn_file_actions_addopen(&actions, STDIN_FILENO, "/dev/null", O_RDONLY, 0);
    ::posix_spawn_file_actions_adddup2(&actions, output, STDOUT_FILENO);
    ::posix_spawn_file_actions_adddup2(&actions, errors, STDERR_FILENO);
    posix_spawnattr_t attributes;
    ::posix_spawnattr_init(&attributes);
    ::posix_spawnattr_setflags(&attributes, POSIX_SPAWN_SETPGROUP);
    const int error = ::posix_spawnp(&id_, argv[0], &actions, &attributes, argv.data(), environ);
    ::posix_spawnattr_destroy(&attributes);
    ::posix_spawn_file_actions_destroy(&actions);
    if (error != 0) {
      fail(ErrorKind::command, "cannot run {}: {}", quote(command.front()),
           std::generic_category().message(error));
    }
  }
  Child(const Child&) = delete;
  Child& operator=(const Child&) = delete;

  ~Child() {
    if (ended()) return;
    ::kill(-id_, SIGTERM);
    const auto deadline = Clock::now() + std::chrono::seconds(2);
    while (!ended() && Clock::now() < deadline) {
      std::this_thread::sleep_for(std::chrono::milliseconds(10));
    }
    ::kill(-id_, SIGKILL);
    if (!ended()) ::waitpid(id_, nullptr, 0);
  }

  bool ended() {
    int status = 0;
    const pid_t waited = failure_ ? 0 : ::waitpid(id_, &status, WNOHANG);
    if (waited < 0 && errno != EINTR) {
      failure_ = "ended with a status that could not be read";
    } else if (waited > 0 && WIFSIGNALED(status)) {
      failure_ = "was killed by signal " + std::to_string(WTERMSIG(status));
    } else if (waited > 0) {
      failure_ = status == 0 ? "" : "exited with status " + std::to_string(WEXITSTATUS(status));
    }
    return failure_.has_value();
  }

  [[nodiscard]] std::string failure() const { return failure_.value_or(""); }

 private:
  pid_t id_ = 0;
  std::optional<std::string> failure_;
};

void append_keeping_end(std::string& text, std::string_view more) {
  constexpr size_t kKept = size_t{4} << 20U;
  text += more;
  if (text.size() > 2 * kKept) text.erase(0, text.size() - kKept);
}

// Appends the output that arrives within `milliseconds` to `result`. Returns false if none arrived.
bool collect(std::array<Pipe, 2>& pipes, int milliseconds, ProcessResult& result) {
  std::array<pollfd, 2> watched = {
      {{pipes[0].ours.get(), POLLIN, 0}, {pipes[1].ours.get(), POLLIN, 0}}};
  if (::poll(watched.data(), watched.size(), milliseconds) <= 0) return false;
  std::string buffer(65536, '\0');
  for (size_t i = 0; i < pipes.size(); ++i) {
    if (watched.at(i).revents == 0) continue;
    const ssize_t count = ::read(watched.at(i).fd, buffer.data(), buffer.size());
    if (count == 0 || (count < 0 && errno != EINTR)) pipes.at(i).ours = Descriptor();
    const std::string_view bytes(buffer.data(), count > 0 ? static_cast<size_t>(count) : 0);
    if (i == 0) append_keeping_end(result.output, bytes);
    append_keeping_end(result.both, bytes);
  }
  return true;
}

}  // namespace

std::vector<std::string> replaced(std::vector<std::string> command, std::string_view mark,
                                  const std::string& text) {
  for (std::string& word : command) {
    for (size_t at = word.find(mark); at != std::string::npos;
         at = word.find(mark, at + text.size())) {
      word.replace(at, mark.size(), text);
    }
  }
  return command;
}

std::vector<std::string> with_path(std::vector<std::string> command,
                                   const std::filesystem::path& path) {
  // A leading dash would make the path an option.
  return replaced(std::move(command), "{}",
                  path.native().starts_with('-') ? "./" + path.native() : path.native());
}

ProcessResult run_process(const std::vector<std::string>& command, const ProcessOptions& options) {
  std::array<Pipe, 2> pipes;
  for (Pipe& pipe : pipes) {
    if (options.capture) pipe.open();
  }
  Child child(command, options.capture ? pipes[0].theirs.get() : STDERR_FILENO,
              options.capture ? pipes[1].theirs.get() : STDERR_FILENO);
  for (Pipe& pipe : pipes) pipe.theirs = Descriptor();

  ProcessResult result;
  const auto start = Clock::now();
  while (!child.ended()) {
    if (options.should_stop && options.should_stop()) fail(ErrorKind::interrupted, "interrupted");
    const std::chrono::duration<double> elapsed = Clock::now() - start;
    if (options.timeout_seconds && elapsed.count() > *options.timeout_seconds) {
      result.failure = fmt::format("ran for more than {} s", *options.timeout_seconds);
      return result;
    }
    collect(pipes, 10, result);
    if (options.meanwhile) options.meanwhile(elapsed.count(), result);
  }
  // A daemon that the child left behind may hold the pipes open, so do not wait for end of file.
  for (int reads = 0; reads < 64 && collect(pipes, 0, result);) ++reads;
  result.failure = child.failure();
  return result;
}

}  // namespace ckavg
