// The helpers of harness.h, and the cases that every format must pass.

#include "harness.h"

#include <algorithm>
#include <cmath>
#include <filesystem>
#include <nlohmann/json.hpp>

#include "codec/zip.h"
#include "engine/convert.h"
#include "engine/tensor_reader.h"
#include "formats/open.h"
#include "store/files.h"

namespace ckavg::format_tests {
namespace {

Array array_of(const Tensor& tensor) {
  const Shape& shape = tensor.shape();
  Array array{tensor.dtype(), shape, std::vector<double>(volume(shape))};
  TensorReader reader;
  const std::span<char> bytes = reader.read(tensor, Box::whole(shape), row_major(shape.size()));
  decode(array.dtype, bytes.data(), std::span(array.values));
  return array;
}

const Entry& entry_in(const Checkpoint& checkpoint, std::string_view name) {
  std::string others;
  for (const Entry& entry : checkpoint.entries) {
    if (entry.name == name) return entry;
    others += ' ' + entry.name;
  }
  throw std::runtime_error("no entry is called " + std::string(name) + ". There are:" + others);
}

testing::AssertionResult is_error(const Error& error, ErrorKind kind, Words said) {
  const std::string_view message = error.what();
  if (error.kind() != kind) {
    return testing::AssertionFailure()
           << "the kind is " << to_string(error.kind()) << ": " << message;
  }
  for (const std::string_view words : said) {
    if (message.find(words) != std::string_view::npos) continue;
    return testing::AssertionFailure() << "the message lacks \"" << words << "\": " << message;
  }
  return testing::AssertionSuccess();
}

}  // namespace

std::ostream& operator<<(std::ostream& out, const Array& array) {
  out.precision(12);
  out << name_of(array.dtype) << ' ' << to_string(array.shape) << ':';
  for (const double value : array.values) out << ' ' << value;
  return out;
}

Array floats(std::initializer_list<double> values) {
  return {DType::float32, {values.size()}, values};
}

std::string float_bytes(const Array& array) {
  std::string bytes;
  for (const double value : array.values) put<float>(bytes, value);
  return bytes;
}

Array matrix_at(double save) {
  Array matrix{DType::float32, {3, 5}};
  for (int i = 1; i <= 15; ++i) matrix.values.push_back((save * i) + 0x1p-12);
  return matrix;
}

Array vector_at(double save) { return floats({-4 * save, -8 * save, -12 * save}); }

Array counter_at(double save) { return {DType::int64, {}, {std::trunc(10 * save)}}; }

Array moment_at(double save, const Shape& shape) {
  return {DType::float32, shape, std::vector<double>(volume(shape), 100 * save)};
}

Arrays model_at(double save) {
  return {{"w", matrix_at(save)}, {"b", vector_at(save)}, {"count", counter_at(save)}};
}

Arrays with_donors_counter(double save, int donor) {
  Arrays model = model_at(save);
  model["count"] = counter_at(donor);
  return model;
}

Array rounded(Array array, DType dtype) {
  array.dtype = dtype;
  for (double& value : array.values) value = std::round(4 * value) / 4;
  return array;
}

std::string zip_of(std::initializer_list<std::pair<std::string_view, std::string_view>> members) {
  zip::Builder builder;
  std::vector<Patch> patches;
  std::vector<uint32_t> checksums;
  for (const auto& [name, bytes] : members) {
    patches.push_back({builder.add(std::string(name), bytes.size()), std::string(bytes)});
    checksums.push_back(checksum(Crc::crc32, bytes));
  }
  for (size_t i = 0; i < members.size(); ++i) patches.push_back(builder.header(i, checksums[i]));
  patches.push_back(builder.ending(checksums));
  std::string archive(builder.size(), '\0');
  for (const Patch& patch : patches) archive.replace(patch.offset, patch.bytes.size(), patch.bytes);
  return archive;
}

std::string FormatTest::location_of(std::string_view path) {
  return "mem://formats/" + std::string(path);
}

void FormatTest::load(std::string_view fixture) {
  load_as("formats/" + std::string(fixture), fixture);
}

void FormatTest::load_as(std::string_view fixture, std::string_view path) {
  const std::string source = CKAVG_FIXTURES "/" + std::string(fixture);
  if (!is_folder(source)) {
    write(path, read_small_file(source));
    return;
  }
  for (const std::string& name : list_folder(source)) {
    load_as(std::string(fixture) + '/' + name, std::string(path) + '/' + name);
  }
}

void FormatTest::write(std::string_view file, std::string_view bytes) {
  store_.write(location_of(file), std::string(bytes));
}

void FormatTest::erase(std::string_view path) { store_.erase(location_of(path)); }

void FormatTest::copy(std::string_view from, std::string_view to) {
  store_.copy(location_of(from), location_of(to));
}

void FormatTest::replace(std::string_view file, std::string_view old, std::string_view with) {
  std::string bytes = read(file);
  const size_t at = bytes.find(old);
  if (at == std::string::npos) throw std::runtime_error(std::string(file) + " lacks those bytes");
  write(file, bytes.replace(at, old.size(), with));
}

Names FormatTest::files_in(std::string_view folder) {
  const std::string location = location_of(folder);
  Names names;
  for (const auto& [name, bytes] : store_.contents(location)) {
    names.push_back(name.substr(std::min(location.size() + 1, name.size())));
  }
  return names;
}

std::string FormatTest::read(std::string_view file) { return read_small_file(location_of(file)); }

std::string FormatTest::zip_member(std::string_view file, std::string_view member) {
  const SourcePtr source = open_input(location_of(file));
  const RecordPtr record = zip::Reader(source, 0, source->size()).find(member);
  if (!record) throw std::runtime_error(std::string(file) + " lacks " + std::string(member));
  return record->read();
}

CheckpointPtr FormatTest::open(std::string_view path, Scope scope) {
  return open_checkpoint(location_of(path), scope);
}

Arrays FormatTest::tensors_in(const Checkpoint& checkpoint) {
  Arrays arrays;
  for (const Entry& entry : checkpoint.entries) {
    if (entry.tensor() != nullptr) arrays[entry.name] = array_of(*entry.tensor());
  }
  return arrays;
}

Arrays FormatTest::tensors_in(std::string_view path) { return tensors_in(*open(path)); }

Arrays FormatTest::weights_in(std::string_view path, const Names& keys, Scope scope) {
  const CheckpointPtr checkpoint = open(path, scope);
  Arrays arrays;
  for (const auto& [name, entry] : checkpoint->weights(keys).items) {
    arrays[name] = array_of(std::get<Tensor>(checkpoint->entries[entry].data));
  }
  return arrays;
}

Array FormatTest::tensor_in(std::string_view path, std::string_view name) {
  return array_of(std::get<Tensor>(entry_in(*open(path), name).data));
}

Names FormatTest::names_in(std::string_view path, Role role) {
  const CheckpointPtr checkpoint = open(path);
  Names names;
  for (const Entry& entry : checkpoint->entries) {
    if (entry.role == role) names.push_back(entry.name);
  }
  std::ranges::sort(names);
  return names;
}

bool FormatTest::are_tied(std::string_view path, std::string_view first, std::string_view second) {
  const CheckpointPtr checkpoint = open(path);
  return std::get<Tensor>(entry_in(*checkpoint, first).data).identity() ==
         std::get<Tensor>(entry_in(*checkpoint, second).data).identity();
}

std::string FormatTest::state_in(std::string_view path, std::string_view key) {
  const Metadata metadata = read_metadata(location_of(path));
  return metadata.state ? at_path(*metadata.state, key).dump() : "no state";
}

Names FormatTest::average(Words inputs, std::string_view output, const AverageOptions& options) {
  std::vector<std::filesystem::path> locations;
  for (const std::string_view input : inputs) locations.emplace_back(location_of(input));
  AverageOptions on_one_thread = options;
  on_one_thread.run.threads = 1;
  const AverageResult result = ckavg::average(locations, location_of(output), on_one_thread);
  Names codes;
  for (const Diagnostic& diagnostic : result.diagnostics) {
    if (diagnostic.severity == Severity::warning) codes.push_back(diagnostic.code);
  }
  return codes;
}

testing::AssertionResult FormatTest::open_fails(std::string_view path, ErrorKind kind, Words said) {
  try {
    open(path);
  } catch (const Error& error) {
    return is_error(error, kind, said);
  }
  return testing::AssertionFailure() << path << " opens";
}

testing::AssertionResult FormatTest::average_fails(Words inputs, ErrorKind kind, Words said,
                                                   const AverageOptions& options,
                                                   std::string_view output) {
  try {
    average(inputs, output, options);
  } catch (const Error& error) {
    if (!files_in(output).empty()) return testing::AssertionFailure() << "an output was left";
    return is_error(error, kind, said);
  }
  return testing::AssertionFailure() << "the average succeeds";
}

std::ostream& operator<<(std::ostream& out, const Sample& sample) { return out << sample.fixture; }

std::string sample_name(const testing::TestParamInfo<Sample>& info) {
  return std::string(info.param.fixture);
}

void EveryFormat::SetUp() { load(GetParam().fixture); }

std::string EveryFormat::save(int number) {
  return std::string(GetParam().fixture) + '/' + std::to_string(number) +
         std::string(GetParam().suffix);
}

std::string EveryFormat::output() { return "average" + std::string(GetParam().suffix); }

Names EveryFormat::required_files() {
  if (!GetParam().suffix.empty()) return {save(2)};
  Names files;
  for (const RequiredFile& file : GetParam().required) {
    files.push_back(save(2) + '/' + std::string(file.name));
  }
  if (files.empty()) throw std::logic_error("a sample that is a folder must list its files");
  return files;
}

Arrays EveryFormat::weights_of(std::string_view path, Scope scope) {
  const std::string key(GetParam().key);
  return weights_in(path, key.empty() ? Names() : Names{key}, scope);
}

TEST_P(EveryFormat, IsRecognised) {
  EXPECT_TRUE(looks_like_checkpoint(location_of(save(1))));
  EXPECT_EQ(open(save(1))->format.name, GetParam().format);
  EXPECT_EQ(read_metadata(location_of(save(1))).format, GetParam().format);
  EXPECT_FALSE(is_own_output(location_of(save(1))));
}

TEST_P(EveryFormat, HasTheTensorsThatWereSaved) {
  const Sample& sample = GetParam();
  EXPECT_EQ(weights_of(save(1)), sample.weights(1, 1));
  EXPECT_EQ(weights_of(save(2), Scope::weights), sample.weights(2, 2));

  const CheckpointPtr checkpoint = open(save(2));
  int matrices = 0;
  for (const Entry& entry : checkpoint->entries) {
    if (entry.tensor() == nullptr || array_of(*entry.tensor()) != matrix_at(2)) continue;
    EXPECT_EQ(entry.role, Role::weight) << entry.name;
    ++matrices;
  }
  EXPECT_EQ(matrices, 1);
  if (sample.moment.empty()) {
    EXPECT_EQ(names_in(save(2), Role::optimizer), Names());
    return;
  }
  EXPECT_EQ(entry_in(*checkpoint, sample.moment).role, Role::optimizer);
  const Array moment = tensor_in(save(2), sample.moment);
  EXPECT_EQ(moment, moment_at(2, moment.shape));
}

TEST_P(EveryFormat, AveragesTheWeightsAndKeepsTheRest) {
  const Sample& sample = GetParam();
  const std::string donor = save(sample.donor);
  EXPECT_EQ(average({save(1), save(2)}, output()), Names());

  EXPECT_EQ(open(output())->format.name, sample.format);
  EXPECT_EQ(is_own_output(location_of(output())), sample.has_provenance);
  EXPECT_EQ(weights_of(output()), sample.weights(1.5, sample.donor));
  for (const Role role : {Role::weight, Role::optimizer, Role::bookkeeping}) {
    EXPECT_EQ(names_in(output(), role), names_in(donor, role));
  }
  if (!sample.moment.empty()) {
    EXPECT_EQ(tensor_in(output(), sample.moment),
              moment_at(sample.donor, tensor_in(donor, sample.moment).shape));
  }
  for (const std::string_view name : sample.copied) {
    const std::string file = '/' + std::string(name);
    EXPECT_EQ(read(output() + file), read(donor + file));
  }
}

// Reading an input verifies its checksums, so this also checks those that ckavg wrote.
TEST_P(EveryFormat, AnAverageCanBeAveragedAgain) {
  const Sample& sample = GetParam();
  const std::string again = "again" + std::string(sample.suffix);
  average({save(1), save(2)}, output());
  average({output(), save(1)}, again, {.metadata_from = Donor::first});
  EXPECT_EQ(weights_of(again), sample.weights(1.25, sample.donor));
}

TEST_P(EveryFormat, CastsTheFloatingWeightsOrRefusesTo) {
  const Sample& sample = GetParam();
  const AverageOptions options = {.dtype = "float16"};
  if (!sample.casts) {
    EXPECT_TRUE(average_fails({save(1), save(2)}, ErrorKind::unsupported, {"--dtype"}, options));
    return;
  }
  average({save(1), save(2)}, output(), options);
  Arrays expected = sample.weights(1.5, sample.donor);
  for (auto& [name, array] : expected) {
    if (array.dtype == DType::float32) array = rounded(array, DType::float16);
  }
  EXPECT_EQ(weights_of(output()), expected);
  if (!sample.moment.empty()) {
    EXPECT_EQ(name_of(tensor_in(output(), sample.moment).dtype), "float32");
  }
}

TEST_P(EveryFormat, NamesAFileThatIsTruncated) {
  for (const std::string& file : required_files()) {
    const std::string whole = read(file);
    for (const size_t size : {size_t{0}, size_t{20}, whole.size() / 2, whole.size() - 1}) {
      write(file, whole.substr(0, size));
      EXPECT_TRUE(open_fails(save(2), ErrorKind::corrupt, {file})) << "cut to " << size;
    }
    write(file, whole);
  }
}

TEST_P(EveryFormat, NamesAFileThatIsMissing) {
  const Names files = required_files();
  for (size_t i = 0; i < files.size(); ++i) {
    const std::vector<RequiredFile>& required = GetParam().required;
    const RequiredFile file =
        required.empty() ? RequiredFile{.if_missing = ErrorKind::io} : required[i];
    const std::string name = file.called.empty() ? base_name(files[i]) : std::string(file.called);
    const std::string whole = read(files[i]);
    erase(files[i]);
    EXPECT_TRUE(open_fails(save(2) + std::string(file.prefix), file.if_missing, {save(2), name}));
    write(files[i], whole);
  }
}

TEST_P(EveryFormat, NoticesAChangedWeightIfItHasChecksums) {
  const Sample& sample = GetParam();
  const std::string file = required_files().front();
  const double first = matrix_at(2).values.front();
  replace(file, float_bytes(floats({first})), float_bytes(floats({first + 1})));
  if (sample.has_checksums) {
    EXPECT_TRUE(average_fails({save(1), save(2)}, ErrorKind::corrupt, {file, "checksum"}));
  }

  average({save(1), save(2)}, output(), {.run = {.verify = !sample.has_checksums}});
  Arrays expected = sample.weights(1.5, sample.donor);
  for (auto& [name, array] : expected) {
    if (array == matrix_at(1.5)) array.values.front() += 0.5;
  }
  EXPECT_EQ(weights_of(output()), expected);
}

}  // namespace ckavg::format_tests
