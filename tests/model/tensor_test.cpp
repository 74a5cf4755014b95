#include "model/tensor.h"

#include "testing.h"

namespace ckavg {
namespace {

Piece rows(uint64_t first, uint64_t count, uint64_t bytes = 64) {
  return Piece::packed(whole_record(source_from_bytes("data", std::string(bytes, '\0'))),
                       {{first, 0}, {count, 2}});
}

auto making(std::vector<Piece> pieces) {
  return [pieces = std::move(pieces)] { return Tensor("w", DType::float32, {4, 2}, pieces); };
}

TEST(Tensor, PiecesMustMakeUpTheShapeExactly) {
  EXPECT_EQ(making({rows(3, 1), rows(4, 0), rows(0, 3)})().bytes(), 32);
  EXPECT_THAT(making({rows(0, 3)}), fails(ErrorKind::corrupt, "parts hold 6"));
  EXPECT_THAT(making({rows(0, 2), rows(1, 2)}), fails(ErrorKind::corrupt, "overlap"));
  EXPECT_THAT(making({rows(1, 4)}), fails(ErrorKind::corrupt, "a part of"));
  EXPECT_THAT(making({rows(0, 4, 31)}), fails(ErrorKind::corrupt, "needs 32 bytes"));
}

TEST(Tensor, CompactPiecesAreTheStoredOnes) {
  const std::vector pieces{rows(5, 1), rows(0, 3), rows(6, 0), rows(3, 2), rows(6, 2)};
  const Tensor stored("w", DType::float32, {8, 2}, pieces);
  const Tensor compact = Tensor::with_compact_pieces("w", DType::float32, {8, 2}, pieces);
  const auto pieces_in = [](const Tensor& tensor, const Box& box) {
    std::vector<std::tuple<RecordPtr, uint64_t, Shape, Shape, Shape>> found;
    for (const auto& [record, offset, place, strides] : tensor.pieces_near(box)) {
      if (overlap(place, box))
        found.emplace_back(record, offset, place.origin, place.extent, strides);
    }
    return found;
  };
  EXPECT_EQ(compact.pieces().size(), stored.pieces().size());
  for (uint64_t first = 0; first < 8; ++first) {
    for (uint64_t count = 1; first + count <= 8; ++count) {
      const Box box{{first, 1}, {count, 1}};
      EXPECT_EQ(pieces_in(compact, box), pieces_in(stored, box));
    }
  }
}

TEST(BoxCutter, CutsFollowEachOtherAndRespectTheLimit) {
  const Box box{{1, 2, 3}, {5, 7, 3}};
  for (const AxisOrder& order : {AxisOrder{0, 1, 2}, AxisOrder{2, 0, 1}}) {
    for (uint64_t most = 1; most <= 110; ++most) {
      const BoxCutter cutter(box, order, most);
      uint64_t position = 0;
      for (uint64_t i = 0; i < cutter.count(); ++i) {
        const auto [part, start] = cutter.cut(i);
        EXPECT_EQ(start, position);
        EXPECT_LE(volume(part.extent), most);
        for (size_t axis = 0; axis < 3; ++axis) {
          EXPECT_EQ(shared_span(part, box, axis), std::pair(part.origin[axis], part.extent[axis]));
        }
        position += volume(part.extent);
      }
      EXPECT_EQ(position, 105);
    }
  }
}

// With a whole row and a whole column among them, no sorting keeps the parts apart.
TEST(Tensor, TheSearchForOverlapsIsLimited) {
  constexpr uint64_t kSide = 50'000;
  const RecordPtr record = whole_record(source_from_bytes("input", std::string(kSide, 'x')));
  std::vector<Piece> pieces = {Piece::packed(record, {{0, 0}, {1, kSide}}),
                               Piece::packed(record, {{1, 0}, {kSide - 1, 1}})};
  for (uint64_t i = 1; i < kSide; ++i) pieces.push_back(Piece::packed(record, {{i, i}, {1, 1}}));
  EXPECT_THAT([&] { return Tensor("w", DType::uint8, {kSide, kSide}, pieces); },
              fails(ErrorKind::unsupported, "1 billion comparisons between a tensor's parts"));
}

}  // namespace
}  // namespace ckavg
