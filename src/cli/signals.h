#pragma once

namespace ckavg::cli {

/// Makes SIGINT, SIGTERM and SIGHUP a request to stop, so that the work can clean up after itself,
/// and makes a size limit or a closed pipe an ordinary error.
void catch_signals();

bool stop_requested();

/// Dies of the signal that was caught, if one was. Only then does a shell stop its loop.
void resend_caught_signal();

}  // namespace ckavg::cli
