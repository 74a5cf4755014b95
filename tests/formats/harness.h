// What the tests of all formats share. harness_test.cpp has the definitions, and the cases that
// every format must pass. A format's own file lists its samples for those cases, and adds its own.
//
// tests/fixtures/write_formats.py wrote the inputs. Each fixture is a folder with saves 1 and 2 of
// one small model. Every value is linear in the number of the save, so the mean of the two is
// "save 1.5", with no rounding.
#pragma once

#include <gtest/gtest.h>

#include <initializer_list>
#include <map>
#include <string>
#include <string_view>
#include <vector>

#include "ckavg/average.h"
#include "model/checkpoint.h"
#include "store/memory/memory_store.h"

namespace ckavg::format_tests {

using Names = std::vector<std::string>;
using Words = std::initializer_list<std::string_view>;

/// A tensor's elements, in row-major order.
struct Array {
  DType dtype = DType::float32;
  Shape shape;
  std::vector<double> values;

  bool operator==(const Array&) const = default;
};

std::ostream& operator<<(std::ostream& out, const Array& array);

using Arrays = std::map<std::string, Array>;

/// A float32 vector.
Array floats(std::initializer_list<double> values);

/// The little-endian bytes of a float32 array.
std::string float_bytes(const Array& array);

// The formulas of write_formats.py.
Array matrix_at(double save);   ///< "w", float32 [3, 5]: save * (1, 2, ... 15) + 2^-12.
Array vector_at(double save);   ///< "b", float32 [3]: -4 * save * (1, 2, 3).
Array counter_at(double save);  ///< "count", an int64 scalar: 10 * save, truncated.
Array moment_at(double save, const Shape& shape);  ///< Optimizer state: 100 * save throughout.

/// Those three tensors of the model.
Arrays model_at(double save);

/// The array after a cast to a 16-bit dtype, which rounds away the 2^-12 and nothing else.
Array rounded(Array array, DType dtype);

/// A zip archive of stored members, each given as its name and its bytes.
std::string zip_of(std::initializer_list<std::pair<std::string_view, std::string_view>> members);

/// The base of every suite. All paths are relative to a folder in a `MemoryStore`.
class FormatTest : public testing::Test {
 protected:
  /// Copies a folder of tests/fixtures/formats into the store, under the same name.
  void load(std::string_view fixture);
  /// Copies any file or folder of tests/fixtures into the store, as `path`.
  void load_as(std::string_view fixture, std::string_view path);

  void write(std::string_view file, std::string_view bytes);
  void erase(std::string_view path);
  void copy(std::string_view from, std::string_view to);
  /// Replaces the first occurrence of `old` in a file. Throws if there is none.
  void replace(std::string_view file, std::string_view old, std::string_view with);
  /// The files at any depth in a folder, sorted.
  Names files_in(std::string_view folder);

  static std::string location_of(std::string_view path);
  static std::string read(std::string_view file);
  /// A member of a zip archive, verified against its checksum.
  static std::string zip_member(std::string_view file, std::string_view member);

  static CheckpointPtr open(std::string_view path, Scope scope = Scope::whole);
  /// Every dense tensor of a checkpoint, by its whole name.
  static Arrays tensors_in(const Checkpoint& checkpoint);
  static Arrays tensors_in(std::string_view path);
  /// The tensors that `Checkpoint::weights` selects. With no `keys`, the format chooses.
  static Arrays weights_in(std::string_view path, const Names& keys = {},
                           Scope scope = Scope::whole);
  static Array tensor_in(std::string_view path, std::string_view name);
  /// The sorted names of the entries that have `role`.
  static Names names_in(std::string_view path, Role role);
  /// Whether two names are the same view of the same bytes.
  static bool are_tied(std::string_view path, std::string_view first, std::string_view second);
  /// A value in the checkpoint's metadata as JSON text, by a path such as "args/lr".
  static std::string state_in(std::string_view path, std::string_view key);

  /// Calls `ckavg::average`, and gives the codes of its warnings.
  static Names average(Words inputs, std::string_view output, const AverageOptions& options = {});

  /// These succeed if the call throws an `Error` of `kind` whose message has each of `said`.
  static testing::AssertionResult open_fails(std::string_view path, ErrorKind kind, Words said);
  testing::AssertionResult average_fails(Words inputs, ErrorKind kind, Words said,
                                         const AverageOptions& options = {},
                                         std::string_view output = "refused");

 private:
  MemoryStore store_;
};

/// A file without which a checkpoint that is a folder cannot be opened.
struct RequiredFile {
  std::string_view name;
  ErrorKind if_missing = ErrorKind::corrupt;
  std::string_view called;  ///< What that error calls the file, if not by its own name.
  std::string_view prefix;  ///< For a bundle: "/NAME", by which to open it within its folder.
};

/// A fixture, and what the shared cases are to expect of it.
struct Sample {
  std::string_view fixture;
  std::string_view format;
  std::string_view suffix;  ///< Of the saves' names. Empty if they are folders.

  /// The expected weights of a save or an average. `donor` is the save that supplies whatever the
  /// format does not average.
  Arrays (*weights)(double save, int donor) = [](double save, int) { return model_at(save); };
  std::string_view key;  ///< Where the weights are. Empty if the format chooses.
  int donor = 1;

  std::string_view moment;  ///< The name of one tensor of optimizer state, if there is any.
  bool casts = true;        ///< False if `dtype` is refused for an output in this format.
  bool has_checksums = true;
  bool has_provenance = true;

  /// For a folder: the files of save 2. The first of them holds the first element of "w".
  std::vector<RequiredFile> required;
  std::vector<std::string_view> copied;  ///< Side files that an average has from its donor.
};

std::ostream& operator<<(std::ostream& out, const Sample& sample);

/// `Sample::weights` for a format that takes its integers from the donor.
Arrays with_donors_counter(double save, int donor);

/// The shared cases. Instantiate it with `testing::ValuesIn(samples)` and `sample_name`.
class EveryFormat : public FormatTest, public testing::WithParamInterface<Sample> {
 protected:
  void SetUp() override;

  static std::string save(int number);
  static std::string output();
  /// The files that hold the tensors of save 2 or say where they are.
  static Names required_files();
  static Arrays weights_of(std::string_view path, Scope scope = Scope::whole);
};

std::string sample_name(const testing::TestParamInfo<Sample>& info);

}  // namespace ckavg::format_tests
