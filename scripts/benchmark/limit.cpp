// The benchmark's limit: it reads and writes the bytes that an average must, and computes nothing.
//
//   limit PLAN THREADS [fsync]
//
// The plan has a line "FILE_COUNT", a line with each path, and then a line for each run of bytes:
//   SIZE OUTPUT_FILE OUTPUT_OFFSET INPUT_COUNT (INPUT_FILE INPUT_OFFSET STORED_SIZE)...
// A stored size of 0 means raw bytes. Any other input is one frame of zstd, which is decompressed.

#include <fcntl.h>
#include <unistd.h>
#include <zstd.h>

#include <algorithm>
#include <atomic>
#include <cstdio>
#include <cstdlib>
#include <fstream>
#include <map>
#include <memory>
#include <string>
#include <thread>
#include <vector>

namespace {

constexpr off_t kChunk = off_t{256} << 10U;

struct Place {
  size_t file = 0;
  off_t offset = 0;
  off_t stored_size = 0;
};

struct Run {
  off_t size = 0;
  Place output;
  std::vector<Place> inputs;
};

void check(bool ok, const char* what) {
  if (ok) return;
  std::perror(what);
  std::_Exit(1);
}

std::vector<Run> read_runs(std::istream& plan) {
  std::vector<Run> runs;
  Run run;
  for (size_t count = 0; plan >> run.size >> run.output.file >> run.output.offset >> count;) {
    run.inputs.resize(count);
    for (Place& input : run.inputs) plan >> input.file >> input.offset >> input.stored_size;
    runs.push_back(run);
  }
  return runs;
}

void move_chunk(const Run& run, off_t start, const std::vector<int>& files, char* buffer) {
  const off_t size = std::min(kChunk, run.size - start);
  const auto count = static_cast<size_t>(size);
  for (const Place& input : run.inputs) {
    check(::pread(files[input.file], buffer, count, input.offset + start) == size, "read");
  }
  check(::pwrite(files[run.output.file], buffer, count, run.output.offset + start) == size,
        "write");
}

// A frame can be decompressed only from its start, so one thread moves the whole run.
void move_compressed(const Run& run, const std::vector<int>& files, char* buffer) {
  static thread_local const std::unique_ptr<ZSTD_DCtx, size_t (*)(ZSTD_DCtx*)> decoder(
      ZSTD_createDCtx(), ZSTD_freeDCtx);
  static thread_local std::vector<char> stored(kChunk);
  for (const Place& input : run.inputs) {
    ZSTD_inBuffer in{stored.data(), 0, 0};
    for (off_t start = 0, consumed = 0; start < run.size; start += kChunk) {
      ZSTD_outBuffer out{buffer, static_cast<size_t>(std::min(kChunk, run.size - start)), 0};
      while (out.pos < out.size) {
        if (const off_t size = std::min(kChunk, input.stored_size - consumed);
            in.pos == in.size && size > 0) {
          in = {stored.data(), static_cast<size_t>(size), 0};
          check(::pread(files[input.file], stored.data(), in.size, input.offset + consumed) == size,
                "read");
          consumed += size;
        }
        check(ZSTD_isError(ZSTD_decompressStream(decoder.get(), &out, &in)) == 0, "decompress");
      }
      if (&input != &run.inputs.back()) continue;
      check(::pwrite(files[run.output.file], buffer, out.size, run.output.offset + start) >= 0,
            "write");
    }
  }
}

}  // namespace

int main(int argc, char** argv) {
  check(argc >= 3, "usage: limit PLAN THREADS [fsync]");
  std::ifstream plan(argv[1]);
  size_t file_count = 0;
  plan >> file_count >> std::ws;
  std::vector<std::string> paths(file_count);
  for (std::string& path : paths) std::getline(plan, path);
  const std::vector<Run> runs = read_runs(plan);

  std::map<size_t, off_t> output_sizes;
  std::vector<std::pair<const Run*, off_t>> chunks;
  for (const Run& run : runs) {
    off_t& size = output_sizes[run.output.file];
    size = std::max(size, run.output.offset + run.size);
    const off_t step = run.inputs.front().stored_size > 0 ? run.size : kChunk;
    for (off_t start = 0; start < run.size; start += step) chunks.emplace_back(&run, start);
  }
  std::vector<int> files;
  for (const std::string& path : paths) {
    const bool is_output = output_sizes.contains(files.size());
    files.push_back(::open(path.c_str(), is_output ? O_WRONLY | O_CREAT : O_RDONLY, 0666));
    check(files.back() >= 0, path.c_str());
  }
  for (const auto& [file, size] : output_sizes) (void)::fallocate(files[file], 0, 0, size);

  std::atomic<size_t> next = 0;
  std::vector<std::jthread> threads(std::strtoul(argv[2], nullptr, 10));
  for (std::jthread& thread : threads) {
    thread = std::jthread([&] {
      alignas(64) static thread_local char buffer[kChunk];  // NOLINT(modernize-avoid-c-arrays)
      for (size_t i = next++; i < chunks.size(); i = next++) {
        const auto [run, start] = chunks[i];
        run->inputs.front().stored_size > 0 ? move_compressed(*run, files, buffer)
                                            : move_chunk(*run, start, files, buffer);
      }
    });
  }
  threads.clear();
  for (const auto& [file, size] : output_sizes) {
    check(argc == 3 || ::fsync(files[file]) == 0, "fsync");
  }
}
