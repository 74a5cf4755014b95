#pragma once

namespace ckavg::cli {

/// Makes SIGINT, SIGTERM and SIGHUP a request to stop, so that the work can clean up after itself,
/// and makes a size limit or a closed pipe an ordinary error.
void catch_signals();

bool stop_requested();

/// If a signal was caught, raises the signal again with its default action. A shell stops a loop
/// only if the child process dies of the signal.
void resend_caught_signal();

/// Ends the process silently, as SIGPIPE ends `cat` when its reader has gone. The signal is
/// deferred until this call, so that work under way can be finished.
void end_by_broken_pipe();

}  // namespace ckavg::cli
