#pragma once

#include <span>
#include <vector>

#include "base/buffer.h"
#include "engine/verifier.h"
#include "model/value.h"
#include "store/fetch.h"

namespace ckavg {

/// Adds what reading `box` will ask of the tensor's sources.
void add_spans(const Tensor& tensor, const Box& box, std::vector<Span>& spans);

/// Adds what evaluating one chunk of a value will ask for. Only the first chunk reads what they
/// share.
void add_spans(const Elements& chunk, bool is_first, std::vector<Span>& spans);

/// Reads boxes of tensors, however they are strided and cut up. One thread uses each.
class TensorReader {
 public:
  /// `verifier`, if there is one, expects every tensor that will be read.
  explicit TensorReader(Verifier* verifier = nullptr) : verifier_(verifier) {}

  /// The values in `box`, packed in `order`. They are valid until the next call.
  std::span<char> read(const Tensor& tensor, const Box& box, const AxisOrder& order) {
    return read(tensor, box, order, packed_);
  }

  /// The same, in a buffer of the caller's.
  std::span<char> read(const Tensor& tensor, const Box& box, const AxisOrder& order,
                       Buffer& buffer);

  /// A run of a record's bytes, valid until the next call.
  std::span<char> read(const Record& record, uint64_t offset, uint64_t size);

 private:
  struct Axis {
    uint64_t extent;
    uint64_t from_stride;  // In bytes, as is the next.
    uint64_t to_stride;
  };

  void read_directly(const Record& record, uint64_t offset, std::span<char> out);
  void read_strided(const Record& record, uint64_t offset, std::span<const Axis> axes, uint64_t run,
                    char* out);
  static void scatter(const char* in, std::span<const Axis> axes, uint64_t run, char* out);

  Verifier* verifier_;
  std::vector<Axis> axes_;  // Kept, to spare each read an allocation.
  Buffer packed_;
  Buffer scattered_;
};

}  // namespace ckavg
