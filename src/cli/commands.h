#pragma once

#include "cli/arguments.h"
#include "cli/console.h"

namespace ckavg::cli {

struct Command {
  Syntax syntax;
  void (*run)(const Arguments&, Console&);
};

Command average_command();
Command merge_command();
Command inspect_command();
Command diff_command();
Command ring_command();
Command watch_command();
Command search_command();
Command commit_command();
Command completion_command();

/// In the order of the help. The first is the one that runs when none is named.
std::vector<Command> all_commands();

}  // namespace ckavg::cli
