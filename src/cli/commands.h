#pragma once

#include "cli/arguments.h"
#include "cli/console.h"

namespace ckavg::cli {

struct Command {
  Syntax syntax;
  void (*run)(const Arguments&, Console&);
};

Command average_command();
Command inspect_command();
Command diff_command();
Command ring_command();
Command watch_command();
Command search_command();
Command commit_command();

}  // namespace ckavg::cli
