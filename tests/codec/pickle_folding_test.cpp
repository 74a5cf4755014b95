#include "codec/pickle_folding.h"

#include <array>
#include <random>

#include "codec/bytes.h"
#include "codec/pickle_view.h"
#include "testing.h"

namespace ckavg::pickle {
namespace {

constexpr auto kFoldedClasses = std::to_array<std::string_view>({"Small"});

// Writes a list of instances as Python does, with `Small` and `Other` as their classes. With
// `shares`, later instances may recall an earlier instance, or a tuple within one.
std::string list_of_instances(unsigned seed, bool shares, bool memoizes) {
  std::mt19937 random(seed);
  std::string bytes = "\x80\x04";
  uint32_t keys = 0;
  const auto remember = [&] {
    bytes += memoizes ? '\x94' : 'r';
    if (!memoizes) put<uint32_t>(bytes, keys);
    return keys++;
  };
  const auto recall = [&](uint32_t key) {
    bytes += 'j';
    put<uint32_t>(bytes, key);
  };
  const auto define = [&](std::string_view opcodes) {
    bytes += opcodes;
    const uint32_t key = remember();
    bytes += '0';
    return key;
  };
  const std::array classes{define("cm\nSmall\n"), define("cm\nSmall\n"), define("cm\nOther\n")};
  const uint32_t field = define("\x8c\x01x");
  std::vector<uint32_t> shareable;
  bytes += "](";
  for (int i = 0; i < 20; ++i) {
    recall(classes.at(random() % classes.size()));
    bytes += ")\x81";
    const uint32_t instance = remember();
    bytes += '}';
    remember();
    recall(field);
    if (shares && !shareable.empty() && random() % 4 == 0) {
      recall(shareable[random() % shareable.size()]);
    } else {
      bytes += {'K', static_cast<char>(i), '\x85'};
      shareable.push_back(remember());
    }
    bytes += "sb";
    shareable.push_back(instance);
  }
  return bytes + "e.";
}

ptrdiff_t count_folded(FoldedPickle& pickle) {
  Graph& graph = pickle.graph;
  return std::ranges::count_if(graph[graph.root].updates(), [&](const Update& item) {
    return graph[item.value].kind() == Kind::folded;
  });
}

TEST(PickleFolding, WritesWhatTheUnfoldedGraphWrites) {
  for (unsigned seed = 0; seed < 200; ++seed) {
    const std::string bytes = list_of_instances(seed, seed % 2 == 0, seed % 3 == 0);
    FoldedPickle folded(bytes, limits::kPickleGraph, kFoldedClasses);
    ASSERT_GT(count_folded(folded), 0) << seed;
    ASSERT_EQ(write(folded, [](Id, Graph&) {}), write(read(bytes).graph)) << seed;
  }
}

TEST(PickleFolding, EveryTruncationIsAnError) {
  const std::string bytes = list_of_instances(0, true, true);
  for (size_t size = 0; size < bytes.size(); ++size) {
    EXPECT_THAT([&] { FoldedPickle(bytes.substr(0, size), limits::kPickleGraph, kFoldedClasses); },
                fails(ErrorKind::corrupt, "too soon"));
  }
}

}  // namespace
}  // namespace ckavg::pickle
