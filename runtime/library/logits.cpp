#include "logits.h"

#include <algorithm>
#include <cmath>
#include <functional>

#include "lanes.h"

namespace halfbyte {
namespace {

// Of one block.
template <typename Lanes, typename Entry>
Entry peak_of(const Entry* entries) {
  constexpr int WIDTH = sizeof(Lanes) / sizeof(Entry);
  const auto at = [&](int index) { return load<Lanes>(entries + index * WIDTH); };
  Lanes peaks = at(0);
  for (int index = 0; index < LOGIT_BLOCK / WIDTH; index += 4) {  // four at a time, so that few wait for each other
    __builtin_prefetch(entries + index * WIDTH + 4096 / sizeof(Entry));  // the processor's own stops at a page's end
    peaks =
        greater_of(peaks, greater_of(greater_of(at(index), at(index + 1)), greater_of(at(index + 2), at(index + 3))));
  }
  Entry peak = peaks[0];
  for (int lane = 1; lane < WIDTH; ++lane) peak = greater_of<Entry>(peak, peaks[lane]);
  return peak;
}

// The `count`th greatest, or minus infinity if there are fewer.
float nth_greatest(std::vector<float> values, size_t count) {
  if (count > values.size()) return -INFINITY;
  std::nth_element(values.begin(), values.begin() + count - 1, values.end(), std::greater<>());
  return values[count - 1];
}

}  // namespace

void RepetitionPenalty::add(int32_t token) {
  if (factor == 1) return;
  seen.resize(std::max<size_t>(seen.size(), token / LOGIT_BLOCK + 1));
  auto& tokens = seen[token / LOGIT_BLOCK];
  if (!std::count(tokens.begin(), tokens.end(), token)) tokens.push_back(token);
}

void keep_heaviest(Weights& weights, size_t count) {
  const auto end = weights.begin() + std::min(count, weights.size());
  std::partial_sort(weights.begin(), end, weights.end(), [](const auto& a, const auto& b) {
    return a.second > b.second || (a.second == b.second && a.first < b.first);
  });
  weights.erase(end, weights.end());
}

Scores::Scores(const Logits& logits, int tokens, const RepetitionPenalty& penalty)
    : logits_(logits), penalty_(penalty) {
  logits_.vocabulary = tokens;
  for (int start = 0; start < tokens; start += LOGIT_BLOCK) {
    const size_t block = peaks.size();
    const bool is_penalised = block < penalty.seen.size() && !penalty.seen[block].empty();
    if (is_penalised || start + LOGIT_BLOCK > tokens) {
      float scores[LOGIT_BLOCK];
      read_block(block, scores);
      peaks.push_back(peak_of<Floats>(scores));
    } else if (logits.floats) {
      peaks.push_back(peak_of<Floats>(logits.floats + start));
    } else {
      peaks.push_back((peak_of<Codes>(logits.codes + start) - logits.zero) * logits.scale);
    }
  }
}

void Scores::read_block(size_t block, float* scores) const {
  const auto [floats, codes, vocabulary, scale, zero] = logits_;
  const int start = block * LOGIT_BLOCK, count = std::min(LOGIT_BLOCK, vocabulary - start);
  if (floats) std::copy_n(floats + start, count, scores);
  for (int at = 0; codes && at < count; ++at) scores[at] = (codes[start + at] - zero) * scale;
  std::fill(scores + count, scores + LOGIT_BLOCK, -INFINITY);
  if (block >= penalty_.seen.size()) return;
  for (const int32_t token : penalty_.seen[block]) {
    float& score = scores[token - start];
    score = score < 0 ? score * penalty_.factor : score / penalty_.factor;
  }
}

Weights Scores::top(size_t count) const {
  const float bound = nth_greatest(peaks, count);  // at least `count` scores reach it
  Weights found;
  std::vector<float> values;
  for (size_t block = 0; block < peaks.size(); ++block) {
    if (peaks[block] < bound) continue;
    float scores[LOGIT_BLOCK];
    read_block(block, scores);
    for (int at = 0; at < LOGIT_BLOCK; ++at) {
      if (!(scores[at] >= bound) || scores[at] == -INFINITY) continue;
      found.emplace_back(block * LOGIT_BLOCK + at, scores[at]);
      values.push_back(scores[at]);
    }
  }
  const float least = nth_greatest(std::move(values), count);
  found.erase(std::remove_if(found.begin(), found.end(), [&](const auto& each) { return each.second < least; }),
              found.end());
  return found;
}

}  // namespace halfbyte
