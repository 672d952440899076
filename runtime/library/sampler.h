// Chooses a token by its score. runtime/decoding/sampling.py has the method, and draws the same tokens on the host.
#pragma once

#include <halfbyte.h>

#include <random>

#include "logits.h"

namespace halfbyte {

class Sampler {
 public:
  // For the answer that follows `prompt`.
  Sampler(const halfbyte_settings& settings, const std::vector<int32_t>& prompt);
  // The token then counts as part of the text, for the penalty.
  int32_t choose(const Scores& scores);

  RepetitionPenalty penalty;

 private:
  int32_t draw_from_top(const Weights& top, float peak);
  int32_t draw_from_all(const Scores& scores, float peak);
  size_t draw();

  halfbyte_settings settings_;
  float sharpness_;  // 1 / the temperature
  std::mt19937 random_;
  // In proportion to the candidates' chances, in whole blocks; and the greatest and the sum of each block.
  std::vector<float> weights_, peaks_, sums_;
};

}  // namespace halfbyte
