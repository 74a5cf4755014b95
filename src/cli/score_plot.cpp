#include "cli/score_plot.h"

#include <fmt/format.h>

#include <algorithm>
#include <cmath>

#include "base/text.h"

namespace ckavg::cli {
namespace {

constexpr double kLeft = 84;
constexpr double kRight = 696;
constexpr double kTop = 76;
constexpr double kBottom = 340;
constexpr std::string_view kInk = "#333";
constexpr std::string_view kBlue = "#1f66a8";
constexpr std::string_view kOrange = "#c2500a";

std::string escaped(std::string_view text) {
  std::string safe;
  for (const char c : printable(text)) {
    safe += c == '<' ? "&lt;" : c == '>' ? "&gt;" : c == '&' ? "&amp;" : std::string(1, c);
  }
  return safe;
}

class Plot {
 public:
  Plot(const SearchResult& result, const SearchOptions& options, const TrialNames& names)
      : result_(result), options_(options), names_(names) {
    std::vector<double> scores;
    for (const Trial& trial : result.trials) {
      if (trial.score.value) scores.push_back(*trial.score.value);
    }
    const auto [least, most] = std::ranges::minmax(scores);
    // Ticks fall on 1, 2 or 5 times a power of ten.
    const double rough =
        std::max({(most / 5) - (least / 5), std::abs(most) * 1e-6, most == least ? 0.1 : 1e-300});
    const double power = std::pow(10, std::floor(std::log10(rough)));
    tick_ = power * (rough > 5 * power ? 10 : rough > 2 * power ? 5 : rough > power ? 2 : 1);
    low_ = std::ceil(least / tick_) - 1;
    high_ = std::floor(most / tick_) + 1;
  }

  std::string draw() && {
    svg_ =
        R"(<svg xmlns="http://www.w3.org/2000/svg" width="720" height="400" viewBox="0 0 720 400" )"
        R"(font-family="sans-serif" font-size="13">)"
        "\n<rect width=\"720\" height=\"400\" fill=\"#fff\"/>\n";
    draw_axes();
    draw_trials();
    draw_legend();
    return std::move(svg_) + "</svg>\n";
  }

 private:
  [[nodiscard]] double x_of_mix(double mix) const {
    const auto [low, high] = options_.range;
    return kLeft + ((kRight - kLeft) * (0.03 + (0.94 * (mix - low) / (high - low))));
  }

  [[nodiscard]] double x_of(size_t trial) const {
    if (const std::optional<double> mix = result_.trials[trial].mix) return x_of_mix(*mix);
    return kLeft + ((kRight - kLeft) * (static_cast<double>(trial) + 0.5) /
                    static_cast<double>(result_.trials.size()));
  }
  [[nodiscard]] double y_of(double score) const {
    return kBottom - ((kBottom - kTop) * ((score / tick_) - low_) / (high_ - low_));
  }

  void text(double x, double y, std::string_view anchor, std::string_view content,
            std::string_view more = "") {
    svg_ += fmt::format(R"(<text x="{:.1f}" y="{:.1f}" text-anchor="{}" fill="{}" {}>{}</text>)"
                        "\n",
                        x, y, anchor, kInk, more, escaped(content));
  }
  void line(double x1, double y1, double x2, double y2, std::string_view colour,
            bool dashed = false) {
    svg_ += fmt::format(R"(<line x1="{:.1f}" y1="{:.1f}" x2="{:.1f}" y2="{:.1f}" stroke="{}"{}/>)"
                        "\n",
                        x1, y1, x2, y2, colour, dashed ? R"( stroke-dasharray="6 4")" : "");
  }
  void dot(double x, double y, bool winner, std::string_view title) {
    svg_ +=
        fmt::format(R"(<circle cx="{:.1f}" cy="{:.1f}" r="{}" fill="{}"><title>{}</title></circle>)"
                    "\n",
                    x, y, winner ? 7 : 4, winner ? kOrange : kBlue, escaped(title));
  }

  void label_trials() {
    const bool windows = options_.strategy == Strategy::window;
    const size_t stride = 1 + (result_.trials.size() / 25);
    for (size_t i = 0; i < result_.trials.size(); i += stride) {
      text(x_of(i), kBottom + 20, "middle",
           std::to_string(windows ? result_.trials[i].inputs.size() : i + 1));
    }
    text((kLeft + kRight) / 2, kBottom + 46, "middle",
         windows ? "Checkpoints in the average"
                 : "Candidate, in the order tried: each alone, then the soups");
  }

  void label_mixes() {
    for (const double share : {0.0, 0.25, 0.5, 0.75, 1.0}) {
      const double mix = std::lerp(options_.range.first, options_.range.second, share);
      text(x_of_mix(mix), kBottom + 20, "middle", fmt::format("{:.4g}", mix));
    }
    const auto& inputs = result_.trials.front().inputs;
    text((kLeft + kRight) / 2, kBottom + 46, "middle",
         fmt::format("The weight of {}, against {}", names_.of(inputs.front()),
                     names_.of(inputs.back())));
  }

  void draw_axes() {
    for (int i = 0; i <= static_cast<int>(high_ - low_); ++i) {
      const double score = (low_ + i) * tick_;
      line(kLeft, y_of(score), kRight, y_of(score), i == 0 ? kInk : "#e4e4e4");
      text(kLeft - 8, y_of(score) + 4, "end", fmt::format("{:.8g}", score));
    }
    options_.strategy == Strategy::mix ? label_mixes() : label_trials();
    text(-(kTop + kBottom) / 2, 20, "middle",
         options_.direction == Direction::maximize ? "Score (higher is better)"
                                                   : "Score (lower is better)",
         "transform=\"rotate(-90)\"");
  }

  void draw_trials() {
    const std::vector<Trial>& trials = result_.trials;
    if (const auto baseline = trials.front().score.value) {
      line(kLeft, y_of(*baseline), kRight, y_of(*baseline), kInk, true);
    }
    for (size_t i = 1; options_.strategy == Strategy::window && i < trials.size(); ++i) {
      const auto before = trials[i - 1].score.value;
      const auto score = trials[i].score.value;
      if (before && score) line(x_of(i - 1), y_of(*before), x_of(i), y_of(*score), kBlue);
    }
    for (size_t i = 0; i < trials.size(); ++i) {
      std::vector<std::string> names;
      for (const auto& path : trials[i].inputs) names.push_back(names_.of(path));
      if (const auto score = trials[i].score.value) {
        dot(x_of(i), y_of(*score), i == result_.winner,
            fmt::format("{}: {}", *score, join(names, ", ")));
      } else {
        text(x_of(i), kBottom - 6, "middle", "failed", "font-size=\"10\"");
      }
    }
  }

  void draw_legend() {
    const Trial& winner = result_.trials[result_.winner];
    const Trial& baseline = result_.trials.front();
    dot(kLeft + 12, 24, true, "winner");
    text(kLeft + 32, 28, "start",
         fmt::format(
             "Winner: {:.6g}, from {}", winner.score.value.value_or(0),
             winner.mix ? names_.describe(winner) : count_of(winner.inputs.size(), "checkpoint")));
    if (!baseline.score.value) return;
    line(kLeft, 48, kLeft + 26, 48, kInk, true);
    text(kLeft + 32, 52, "start",
         fmt::format("Baseline: {:.6g}, from {}", *baseline.score.value,
                     names_.describe_baseline(baseline)));
  }

  const SearchResult& result_;
  const SearchOptions& options_;
  const TrialNames& names_;
  double tick_ = 1;
  double low_ = 0;  // `low_` and `high_` are the ends of the score axis, in ticks.
  double high_ = 1;
  std::string svg_;
};

}  // namespace

std::string score_plot(const SearchResult& result, const SearchOptions& options,
                       const TrialNames& names) {
  return Plot(result, options, names).draw();
}

}  // namespace ckavg::cli
