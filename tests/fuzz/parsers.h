// Every parser of ours behind one signature, for the sweeps and for libFuzzer.
#pragma once

#include <span>
#include <string_view>

namespace ckavg {

struct Parser {
  std::string_view name;  ///< Also that of its folder in tests/fixtures/seeds.

  /// May throw an Error. Anything else is a bug.
  void (*parse)(std::string_view bytes);

  /// The sweep damages every so many bytes. More than 1 where the seeds are large.
  size_t sweep_stride = 1;
};

std::span<const Parser> parsers();

}  // namespace ckavg
