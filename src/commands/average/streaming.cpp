#include "commands/average/streaming.h"

#include <condition_variable>
#include <mutex>
#include <unordered_map>

#include "base/context.h"
#include "base/fail.h"
#include "commands/average/job.h"

namespace ckavg {
namespace {

// The tensors, and an imaginary file that holds their bytes end to end for the engine to write.
struct StreamedFile {
  std::vector<WeightInfo> tensors;
  std::vector<size_t> tensor_of_range;

  Layout lay_out(const std::vector<NamedValue>& weights) {
    OutputFile file;
    std::unordered_map<const Value*, size_t> firsts;
    for (const auto& [name, value] : weights) {
      const auto [first, is_new] = firsts.emplace(value.get(), tensors.size());
      tensors.push_back({name, std::string(name_of(value->dtype)), value->shape, value->bytes(),
                         is_new ? std::nullopt : std::optional(first->second)});
      if (!is_new || value->bytes() == 0) continue;
      tensor_of_range.push_back(first->second);
      file.ranges.push_back({file.size, Elements::whole(value)});
      file.size = checked_add(file.size, value->bytes());
    }
    return Layout::single(std::move(file));
  }
};

// The engine's threads start chunks in order but finish them in any order. Each thread waits here
// until all the bytes before its own have been delivered.
class OrderedSink final : public Sink {
 public:
  OrderedSink(const StreamedFile& file, WeightSink& sink) : file_(file), sink_(sink) {}

  void write(uint64_t offset, std::string_view bytes) override {
    std::unique_lock lock(mutex_);
    // The chunk before this one may have failed, in which case `check_stop` throws.
    while (!advanced_.wait_for(lock, std::chrono::milliseconds(20),
                               [&] { return delivered_ == offset; })) {
      check_stop();
    }
    const size_t tensor = file_.tensor_of_range.at(range_);
    sink_.write(tensor, within_range_, bytes);
    delivered_ += bytes.size();
    within_range_ += bytes.size();
    if (within_range_ == file_.tensors[tensor].bytes) {
      ++range_;
      within_range_ = 0;
    }
    advanced_.notify_all();
  }

  void finish() override {}

 private:
  const StreamedFile& file_;
  WeightSink& sink_;
  std::mutex mutex_;
  std::condition_variable advanced_;
  uint64_t delivered_ = 0;
  size_t range_ = 0;
  uint64_t within_range_ = 0;
};

}  // namespace

Recipe resolve_for_sink(const AverageOptions& options) {
  return resolve(options, {"--send-weights"});
}

AverageResult stream_weights(const Choice& choice, Recipe recipe, WeightSink& sink) {
  StreamedFile file;
  Job job(choice, std::move(recipe), {}, [&](const Checkpoint& /*donor*/) {
    return Writer{.lay_out = [&](const Weights& /*weights*/, const Changes& /*changes*/) {
      return file.lay_out(job.weights_alone());
    }};
  });
  Layout layout = job.lay_out({});
  sink.begin(file.tensors);
  job.write(layout,
            [&](const OutputFile& /*file*/) { return std::make_unique<OrderedSink>(file, sink); });
  return job.result();
}

AverageResult read_weights(const std::vector<std::filesystem::path>& inputs, WeightSink& sink,
                           const AverageOptions& options) {
  const StoreScope scope(options.run);
  const Recipe recipe = resolve_for_sink(options);
  return stream_weights(choose_inputs(inputs, recipe), recipe, sink);
}

}  // namespace ckavg
