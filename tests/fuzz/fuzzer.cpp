// libFuzzer's entry point. $PARSER names the parser.

#include <algorithm>
#include <cstdint>
#include <cstdlib>

#include "ckavg/error.h"
#include "parsers.h"

// NOLINTNEXTLINE(readability-identifier-naming): libFuzzer fixes the name.
extern "C" int LLVMFuzzerTestOneInput(const uint8_t* data, size_t size) {
  const char* name = std::getenv("PARSER");
  const auto parsers = ckavg::parsers();
  const auto parser = std::ranges::find(parsers, name == nullptr ? "" : name, &ckavg::Parser::name);
  if (parser == parsers.end()) std::abort();
  try {
    parser->parse({reinterpret_cast<const char*>(data), size});
  } catch (const ckavg::Error&) {
    return 0;  // A refusal is a right answer.
  }
  return 0;
}
