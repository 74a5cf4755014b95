#include "codec/pickle.h"

#include "codec/pickle_view.h"
#include "testing.h"

namespace ckavg::pickle {
namespace {

using namespace std::string_literals;

// pickle.dumps({"n": -2**40, "x": 0.5}, 2)
const std::string kFromPython =
    "\x80\x02}q\x00("
    "X\x01\x00\x00\x00nq\x01\x8a\x06\x00\x00\x00\x00\x00\xffX\x01\x00\x00\x00xq\x02G?\xe0"
    "\x00\x00\x00\x00\x00\x00u."s;

TEST(Pickle, ReadsWhatPythonWroteAndNoFurther) {
  const auto [graph, size] = read(kFromPython + "more");
  EXPECT_EQ(size, kFromPython.size());
  EXPECT_EQ(graph[find_item(graph, graph.root, "n").value()].number(), -(int64_t{1} << 40U));
  EXPECT_EQ(as_number(graph, find_item(graph, graph.root, "x").value()), 0.5);
}

TEST(Pickle, EveryTruncationIsAnError) {
  for (size_t size = 0; size < kFromPython.size(); ++size) {
    EXPECT_THAT([&] { read(kFromPython.substr(0, size)); }, fails(ErrorKind::corrupt, "too soon"));
  }
}

TEST(Pickle, MalformedProgramsAreErrors) {
  for (const char* program :
       {".", "h\x07.", "N(.", "Nt.", "}(Nu.", "NN\x93.", ")Na.", "Nr\xff\xff\xff\x7f.", "\xff"}) {
    EXPECT_THAT([&] { read(program); }, fails(ErrorKind::corrupt)) << program;
  }
}

TEST(Pickle, ACopyIsEditedApartFromItsOriginal) {
  Graph graph = read(kFromPython).graph;
  const Id copy = graph.add_copy(graph.root);
  graph.set_item(copy, "new", graph.add_none());
  graph[copy].updates().front().value = copy;
  EXPECT_EQ(find_item(graph, copy, "n"), copy);
  EXPECT_NE(find_item(graph, graph.root, "n"), copy);
  EXPECT_EQ(find_item(graph, graph.root, "new"), std::nullopt);
}

TEST(Pickle, DepthIsLimitedWhenWriting) {
  std::string nested(limits::kPickleDepth.most + 3, '\x85');  // TUPLE1, around a None.
  nested.front() = 'N';
  nested.back() = '.';
  const Graph graph = read(nested).graph;
  EXPECT_THAT([&] { write(graph); }, fails(ErrorKind::unsupported, "limit"));
}

}  // namespace
}  // namespace ckavg::pickle
