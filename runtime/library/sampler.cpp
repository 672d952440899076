#include "sampler.h"

#include <algorithm>
#include <cmath>
#include <numeric>

#include "error.h"
#include "lanes.h"

namespace halfbyte {
namespace {

// e^x for x <= 0, to 6 digits. With x = n ln 2 + r, it is 2^n times the Taylor series of e^r.
inline Floats exponential(Floats x) {
  constexpr float LOG2_E = 1.44269504f, LN2 = 0.693147181f, LEAST = -87;  // below that, a float holds little but 0
  const Ints in_range = x > LEAST;                                        // all ones, or none
  x = Floats(Ints(x) & in_range);
  const Ints n = __builtin_convertvector(x * LOG2_E - 0.5f, Ints);
  const Floats r = x - __builtin_convertvector(n, Floats) * LN2, r2 = r * r;
  const Floats high = 1 / 24.f + r * (1 / 120.f) + r2 * (1 / 720.f);
  return (1 + r + r2 * (0.5f + r * (1 / 6.f) + r2 * high)) * Floats(((n + 127) << 23) & in_range);
}

// Turns one block's scores into weights, and returns their sum.
float weigh(float* block, float peak, float sharpness) {
  Floats sums = {};
  for (int at = 0; at < LOGIT_BLOCK; at += 4) {
    const Floats weights = exponential((load<Floats>(block + at) - peak) * sharpness);
    memcpy(block + at, &weights, sizeof(weights));
    sums += weights;
  }
  return sums[0] + sums[1] + sums[2] + sums[3];
}

// Of one block's weights.
float sum_above(const float* block, float floor) {
  const auto kept = [&](int at) { return Floats(load<Ints>(block + at) & (load<Floats>(block + at) > floor)); };
  Floats sums = {};
  for (int at = 0; at < LOGIT_BLOCK; at += 16) sums += (kept(at) + kept(at + 4)) + (kept(at + 8) + kept(at + 12));
  return sums[0] + sums[1] + sums[2] + sums[3];
}

}  // namespace

Sampler::Sampler(const halfbyte_settings& settings, const std::vector<int32_t>& prompt)
    : penalty{settings.repetition_penalty, {}},
      settings_(settings),
      sharpness_(1 / std::max(settings.temperature, 1e-20f)),
      random_(settings.seed * 2654435761u + uint32_t(prompt.size())) {
  for (const int32_t token : prompt) penalty.add(token);
}

int32_t Sampler::choose(const Scores& scores) {
  const float peak = *std::max_element(scores.peaks.begin(), scores.peaks.end());
  if (!std::isfinite(peak)) throw Failure(HALFBYTE_FAILED, "The model's logits are not numbers.");
  const int32_t token = !settings_.temperature ? scores.top(1)[0].first
                        : settings_.top_k      ? draw_from_top(scores.top(settings_.top_k), peak)
                                               : draw_from_all(scores, peak);
  penalty.add(token);
  return token;
}

int32_t Sampler::draw_from_top(const Weights& top, float peak) {
  const size_t blocks = (top.size() + LOGIT_BLOCK - 1) / LOGIT_BLOCK;
  weights_.assign(blocks * LOGIT_BLOCK, -INFINITY), peaks_.assign(blocks, 1), sums_.clear();
  for (size_t at = 0; at < top.size(); ++at) weights_[at] = top[at].second;
  for (size_t block = 0; block < blocks; ++block)
    sums_.push_back(weigh(&weights_[block * LOGIT_BLOCK], peak, sharpness_));
  return top[draw()].first;
}

int32_t Sampler::draw_from_all(const Scores& scores, float peak) {
  const size_t blocks = scores.peaks.size();
  const float negligible = 1e-7f / (blocks * LOGIT_BLOCK);  // all such weights together are lost in a float's rounding
  weights_.resize(blocks * LOGIT_BLOCK), peaks_.resize(blocks), sums_.assign(blocks, 0);
  for (size_t block = 0; block < blocks; ++block) {
    peaks_[block] = exponential(Floats{(scores.peaks[block] - peak) * sharpness_})[0];
    if (peaks_[block] < negligible) continue;
    scores.read_block(block, &weights_[block * LOGIT_BLOCK]);
    sums_[block] = weigh(&weights_[block * LOGIT_BLOCK], peak, sharpness_);
  }
  return draw();
}

// An index of `weights_`, among those that top-p keeps.
size_t Sampler::draw() {
  const auto total = [&] { return std::accumulate(sums_.begin(), sums_.end(), 0.0); };
  const double nucleus = settings_.top_p * total();
  for (float floor = 0;;) {  // the sums are of the weights above it
    double left = std::ldexp(random_(), -32) * total();
    size_t block = 0, drawn = 0;
    while (block + 1 < sums_.size() && left >= sums_[block]) left -= sums_[block++];
    while (!sums_[block]) --block;  // rounding took it past the last weight
    for (size_t at = block * LOGIT_BLOCK; at < (block + 1) * LOGIT_BLOCK && left >= 0; ++at) {
      if (weights_[at] > floor) left -= weights_[drawn = at];
    }
    if (settings_.top_p == 1) return drawn;
    floor = weights_[drawn];
    for (block = 0; block < sums_.size(); ++block) {
      sums_[block] = sums_[block] && peaks_[block] > floor ? sum_above(&weights_[block * LOGIT_BLOCK], floor) : 0;
    }
    if (total() < nucleus) return drawn;
  }
}

}  // namespace halfbyte
