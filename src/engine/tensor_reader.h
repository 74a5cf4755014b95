#pragma once

#include <span>
#include <vector>

#include "base/buffer.h"
#include "engine/verifier.h"
#include "model/value.h"
#include "store/fetch.h"

namespace ckavg {

/// Appends to `spans` the byte ranges that reading `box` will need, for reading ahead.
void add_spans(const Tensor& tensor, const Box& box, std::vector<Span>& spans);

/// Appends to `spans` the byte ranges that evaluating one chunk of a value will need. Ranges that
/// all the value's chunks share, such as low-rank factors, are appended only if `is_first`.
void add_spans(const Elements& chunk, bool is_first, std::vector<Span>& spans);

/// Returns the stored bytes that are exactly the elements in `box`, packed in `order`. The result
/// has no record if the elements must be gathered, rearranged or negated.
RecordPart find_packed(const Tensor& tensor, const Box& box, const AxisOrder& order);

/// Reads boxes of tensors, whatever their strides and however they are split into stored pieces.
/// Each thread needs its own TensorReader.
class TensorReader {
 public:
  /// If `verifier` is not null, `Verifier::expect` must be called for every tensor that will be
  /// read.
  explicit TensorReader(Verifier* verifier = nullptr) : verifier_(verifier) {}

  [[nodiscard]] Verifier* verifier() const { return verifier_; }

  /// Returns the elements in `box`, packed in `order`. The result is valid until the next call.
  std::span<char> read(const Tensor& tensor, const Box& box, const AxisOrder& order) {
    return read(tensor, box, order, packed_);
  }

  /// Like the overload above, but stores the result in the caller's `buffer`.
  std::span<char> read(const Tensor& tensor, const Box& box, const AxisOrder& order,
                       Buffer& buffer);

  /// Returns `size` bytes of a record from `offset`, valid until the next call.
  std::span<char> read(const Record& record, uint64_t offset, uint64_t size);

 private:
  struct Axis {
    uint64_t extent;
    uint64_t from_stride;  // Both strides are in bytes.
    uint64_t to_stride;
  };

  void read_directly(const Record& record, uint64_t offset, std::span<char> out);
  void read_strided(const Record& record, uint64_t offset, std::span<const Axis> axes, uint64_t run,
                    char* out);
  static void scatter(const char* in, std::span<const Axis> axes, uint64_t run, char* out);

  Verifier* verifier_;
  std::vector<Axis> axes_;  // A member, so that a read does not have to allocate.
  Buffer packed_;
  Buffer scattered_;
};

}  // namespace ckavg
