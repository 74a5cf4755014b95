#pragma once

namespace ckavg::cli {

/// Makes SIGINT, SIGTERM and SIGHUP a request to stop, so that the work can clean up after itself,
/// and makes a size limit or a closed pipe an ordinary error.
void catch_signals();

bool stop_requested();

/// Dies of the signal that was caught, if one was. Only then does a shell stop its loop.
void resend_caught_signal();

/// Ends the process without a word, as SIGPIPE ends `cat` when its reader has gone. The signal is
/// held off until now so that work under way can be finished.
void end_by_broken_pipe();

}  // namespace ckavg::cli
