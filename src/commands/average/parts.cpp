// Until `commit`, the parts are staged in the folder .NAME.ckavg-parts beside the output:
//
//   PLAN/...        the files, in a folder named by the digest of all that decides their bytes
//   part-I.json     written once part I is whole:
//                   {"version": 2, "plan", "count", "files": {name: size}, "overwrite", "result",
//                    "contents": {name: size and checksum}}. Version 1 has no contents
//   part-I.lock
//
// One of the parts writes the folder's record (ckavg.json) with only the files' names, and `commit`
// adds their sizes and checksums.

#include "commands/average/parts.h"

#include <nlohmann/json.hpp>

#include <algorithm>
#include <map>
#include <set>

#include "base/fail.h"
#include "base/order.h"
#include "base/text.h"
#include "ckavg/version.h"
#include "commands/average/result.h"
#include "model/provenance.h"
#include "publish/destination.h"
#include "publish/folder_record.h"
#include "publish/inventory.h"
#include "store/files.h"

namespace ckavg {
namespace {

namespace fs = std::filesystem;

fs::path parts_folder(const fs::path& output) {
  // If the output is a link to a folder, the parts are staged on the disk of the link's target.
  const fs::path place = resolved(output);
  // A file name is limited to 255 bytes, so a long name is truncated and gets a checksum appended.
  constexpr size_t kLongest = 255 - std::string_view("..ckavg-parts").size();
  std::string name = place.filename();
  if (name.size() > kLongest)
    name = fmt::format("{:.50}-{:08x}", name, checksum(Crc::crc32c, name));
  return place.parent_path() / fmt::format(".{}.ckavg-parts", name);
}

// The contents of part-I.json, which shows that part I is complete.
struct Receipt {
  std::string plan;
  int64_t count = 0;
  std::map<std::string, uint64_t> files;
  bool overwrite = false;
  AverageResult result;
  Contents contents;

  static fs::path path(const fs::path& folder, int64_t part) {
    return folder / fmt::format("part-{}.json", part);
  }

  static std::optional<Receipt> read(const fs::path& file) {
    if (!is_file(file)) return std::nullopt;
    return in_file(file.native(), [&] {
      const Json stored = read_json_object(file);
      if (const int64_t version = integer_at(stored, "version").value_or(0);
          version < 1 || version > 2) {
        fail(ErrorKind::unsupported, "another version of ckavg wrote it");
      }
      try {
        return Receipt{stored.at("plan"),
                       stored.at("count"),
                       stored.at("files"),
                       stored.at("overwrite"),
                       result_from_json(stored.at("result")),
                       stored.value("contents", Contents())};
      } catch (const Json::exception&) {
        fail(ErrorKind::corrupt, "it is damaged. Delete it, and run that part again");
      }
    });
  }

  void write(const fs::path& file, bool durable) const {
    replace_small_file(file,
                       to_text({{"version", 2},
                                {"plan", plan},
                                {"count", count},
                                {"files", files},
                                {"overwrite", overwrite},
                                {"result", to_json(result)},
                                {"contents", contents}}),
                       durable);
  }

  [[nodiscard]] bool has_all_files(const fs::path& folder) const {
    return std::ranges::all_of(files, [&](const auto& file) {
      const Status status = status_of(folder / plan / file.first);
      return status.kind == Status::Kind::file && status.version.size == file.second;
    });
  }
};

// Returns a digest of everything that decides the output's bytes. Machines may mount the run at
// different paths, so only the inputs' base names are included.
std::string plan_digest(const Job& job, const Layout& layout, const fs::path& output) {
  const AverageResult& result = job.result();
  const Recipe& recipe = job.recipe();
  std::string plan =
      fmt::format("{} {} {} {} {}", version(), recipe.execution.part->count, result.donor,
                  recipe.digest(output), make_provenance(result.inputs));
  for (const AveragedInput& input : result.inputs) {
    const Inventory files(input.path);
    plan += fmt::format(" {}@{}", files.bytes(), files.modified());
  }
  for (const std::string& key : job.plan().further_keys()) plan += " +" + key;
  plan += job.plan().describe_corrections() + job.describe_base();
  for (const OutputFile& file : layout.files) plan += fmt::format(" {}={}", file.name, file.size);
  return digest_of(plan);
}

// A sink for one file of a part. Each file is committed to the staging folder as soon as it is
// complete.
class PartFile final : public Sink {
 public:
  PartFile(fs::path path, uint64_t size, bool durable)
      : path_(std::move(path)),
        draft_(store_of(path_).begin(path_, Form::file, durable)),
        sink_(draft_->create("", size)) {}

  void write(uint64_t offset, std::string_view bytes) override { sink_->write(offset, bytes); }

  ByteRanges take_over(std::span<const CopiedRun> runs) override { return sink_->take_over(runs); }

  void finish() override {
    sink_->finish();
    if (!draft_->commit(snapshot_of(path_), {})) fail_as_contended(path_);
  }

 private:
  fs::path path_;
  std::unique_ptr<Draft> draft_;
  std::unique_ptr<Sink> sink_;
};

Layout share_of(Layout layout, Part part) {
  std::vector<uint64_t> costs;
  // A file that holds only optimizer state is read from one input, so it is cheap for its size.
  for (const OutputFile& file : layout.files) costs.push_back(file.size + file.bytes_to_read());
  const std::vector<size_t> owners = share_out(costs, static_cast<size_t>(part.count));
  Layout share;
  for (size_t i = 0; i < owners.size(); ++i) {
    if (std::cmp_equal(owners[i], part.index)) share.files.push_back(std::move(layout.files[i]));
  }
  return share;
}

std::string list_parts(const std::vector<std::string>& numbers) {
  constexpr size_t kMost = 30;
  if (numbers.size() <= kMost) return join(numbers, ", ");
  return fmt::format("{} and {} more", join({numbers.begin(), numbers.begin() + kMost}, ", "),
                     numbers.size() - kMost);
}

// Reads every part's receipt, and throws unless all have the plan of the part that finished last.
std::vector<Receipt> collect_receipts(const fs::path& folder, const fs::path& output) {
  std::vector<std::string> names =
      is_folder(folder) ? list_folder(folder) : std::vector<std::string>();
  std::erase_if(names, [](const std::string& name) {
    return !name.starts_with("part-") || !name.ends_with(".json");
  });
  if (names.empty()) {
    fail(ErrorKind::selection, "no part of {} has been written. Run average with --part first",
         quote(output.native()));
  }
  const std::string latest = std::ranges::max(
      names, {}, [&](const std::string& name) { return modified_time(folder / name); });
  const Receipt reference = Receipt::read(folder / latest).value_or(Receipt());

  std::vector<Receipt> receipts;
  std::vector<std::string> missing;
  std::vector<std::string> foreign;
  for (int64_t part = 0; part < std::clamp<int64_t>(reference.count, 1, 100'000); ++part) {
    std::optional<Receipt> receipt = Receipt::read(Receipt::path(folder, part));
    if (receipt && receipt->plan != reference.plan) {
      foreign.push_back(std::to_string(part));
    } else if (!receipt || !receipt->has_all_files(folder)) {
      missing.push_back(std::to_string(part));
    } else {
      receipts.push_back(std::move(*receipt));
    }
  }
  if (missing.empty() && foreign.empty()) return receipts;
  fail(ErrorKind::selection,
       "{} of the {} of {} are ready{}{}\n  Run those parts again, all with the same inputs and "
       "options",
       receipts.size(), count_of(static_cast<uint64_t>(reference.count), "part"),
       quote(output.native()), missing.empty() ? "" : "\n  missing: " + list_parts(missing),
       foreign.empty() ? "" : "\n  from another plan than the latest: " + list_parts(foreign));
}

// Adds the parts' files and the completed record to `draft`, and returns the output's size. The
// files are adopted and not moved, so a failed commit can be retried.
uint64_t assemble(const fs::path& files, const std::vector<Receipt>& receipts, Draft& draft,
                  const RunOptions& options) {
  Contents contents;
  std::vector<std::string> unrecorded;
  uint64_t bytes = 0;
  for (const Receipt& receipt : receipts) {
    contents.insert(receipt.contents.begin(), receipt.contents.end());
    for (const auto& [name, size] : receipt.files) {
      if (name == kProvenanceFile) continue;
      draft.adopt(name, files / name);
      bytes += size;
      if (!contents.contains(name)) unrecorded.push_back(name);
    }
  }
  contents.merge(read_contents(files, unrecorded, options));
  if (read_folder_provenance(files).empty()) {
    fail(ErrorKind::corrupt, "{} is damaged. Delete it, and run the parts again",
         quote((files / kProvenanceFile).native()));
  }
  return bytes + add_record(read_small_file(files / kProvenanceFile), contents, draft);
}

}  // namespace

std::vector<size_t> share_out(const std::vector<uint64_t>& sizes, size_t parts) {
  const auto order = order_by(sizes.size(), [&](size_t i) { return sizes[i]; }, std::greater());
  std::set<std::pair<uint64_t, size_t>> loads;
  for (size_t part = 0; part < parts; ++part) loads.emplace(0, part);
  std::vector<size_t> owners(sizes.size());
  for (const size_t i : order) {
    const auto [load, part] = loads.extract(loads.begin()).value();
    owners[i] = part;
    loads.emplace(load + sizes[i], part);
  }
  return owners;
}

AverageResult write_part(Job& job, const fs::path& output) {
  const Recipe::Execution& options = job.recipe().execution;
  Layout layout = job.lay_out(output);
  const Format& format = job.donor().format;
  if (!layout.is_folder() || (job.writer().keeps_the_rest && format.has_linked_files)) {
    fail(ErrorKind::unsupported, "--part shares out the files of a folder, and this output is {}",
         layout.is_folder() ? "a bundle, whose index needs all of its data" : "one file");
  }
  job.check_destination(layout, {.reads_earlier_output = false});
  const fs::path folder = parts_folder(output);
  Store& store = store_of(folder);
  store.check_writable(Receipt::path(folder, options.part->index), Form::file);
  const std::string plan = plan_digest(job, layout, output);
  const uint64_t added_by_commit = job.result().output_bytes - layout.size();
  Layout share = share_of(std::move(layout), *options.part);
  const auto as_share = [&](AverageResult result) {
    const bool has_record = std::ranges::count(share.names(), kProvenanceFile) > 0;
    result.output_bytes = share.size() + (has_record ? added_by_commit : 0);
    return result;
  };
  if (options.dry_run) return as_share(job.result());

  const bool durable = options.run.fsync;
  const fs::path receipt_file = Receipt::path(folder, options.part->index);
  const Lock lock = store.lock(fs::path(receipt_file).replace_extension(".lock"), durable,
                               [&] { check_interrupt(options.run); });
  if (auto earlier = Receipt::read(receipt_file);
      earlier && earlier->plan == plan && earlier->has_all_files(folder)) {
    Diagnostics found;
    for (const Diagnostic& diagnostic : earlier->result.diagnostics) found.add(diagnostic);
    found.add(Code::part_exists, "this part was already written");
    job.report(found);
    enforce_strictness(job.result(), options.run);
    earlier->overwrite = options.overwrite;
    earlier->write(receipt_file, durable);
    return as_share(job.result());
  }

  remove_whatever_is_at(receipt_file);
  store.recover(folder / plan);
  job.write(share, [&](const OutputFile& file) {
    return std::make_unique<PartFile>(folder / plan / file.name, file.size, durable);
  });
  Receipt receipt{.plan = plan,
                  .count = options.part->count,
                  .overwrite = options.overwrite,
                  .contents = contents_of(share)};
  for (const OutputFile& file : share.files) receipt.files[file.name] = file.size;
  receipt.result = job.result();
  receipt.write(receipt_file, durable);
  return as_share(receipt.result);
}

AverageResult commit(const fs::path& output, const RunOptions& options) {
  const StoreScope scope(options);
  check_named(output);
  std::ranges::for_each(options.allow, check_code);
  const fs::path folder = parts_folder(output);
  const std::vector<Receipt> receipts = collect_receipts(folder, output);
  AverageResult result = receipts.front().result;
  result.output = output;
  result.diagnostics.clear();
  result.warnings.clear();
  result.notes.clear();
  Diagnostics found;
  std::vector<std::string> names;
  for (const Receipt& receipt : receipts) {
    for (const auto& [name, size] : receipt.files) names.push_back(name);
    for (const Diagnostic& diagnostic : receipt.result.diagnostics) found.add(diagnostic);
  }
  std::vector<fs::path> inputs;
  for (const AveragedInput& input : result.inputs) inputs.push_back(input.path);
  if (!result.base.empty()) inputs.push_back(result.base);
  store_of(output).recover(output);
  Destination destination(output,
                          {.names = names,
                           .inputs = inputs,
                           .overwrite = std::ranges::all_of(receipts, &Receipt::overwrite)},
                          options);
  found.add(destination.diagnostics());
  report_in(result, found, options);
  enforce_strictness(result, options);

  const std::unique_ptr<Draft> draft = destination.begin();
  result.output_bytes = assemble(folder / receipts.front().plan, receipts, *draft, options);
  check_interrupt(options);
  destination.publish(*draft);
  report_in(result, destination.diagnostics(), options);
  remove_whatever_is_at(folder);
  return result;
}

}  // namespace ckavg
