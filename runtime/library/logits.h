// What a method gives for each token that it reads, and the search for the likeliest tokens in that.
//
// A large vocabulary's row takes longer to fetch than anything else outside the model. So it is read once, for the
// peak of each block of tokens. Later steps read only those blocks whose peak is high enough to matter.
#pragma once

#include <cstddef>
#include <cstdint>
#include <utility>
#include <vector>

namespace halfbyte {

constexpr int LOGIT_BLOCK = 256;

// Rows of floats, or of QNN's 16-bit codes. The method owns them, until its next call.
struct Logits {
  const float* floats = nullptr;
  const uint16_t* codes = nullptr;
  int vocabulary = 0;
  float scale = 1;  // a logit is (code - zero) * scale
  int zero = 0;

  Logits from_row(int row) const {
    const size_t start = size_t(row) * vocabulary;
    return {floats ? floats + start : nullptr, codes ? codes + start : nullptr, vocabulary, scale, zero};
  }
};

// It divides the logit of each token that the text has, or multiplies one below 0.
struct RepetitionPenalty {
  void add(int32_t token);

  float factor = 1;
  std::vector<std::vector<int32_t>> seen;  // by block
};

using Weights = std::vector<std::pair<int32_t, double>>;  // by token

// Keeps the `count` heaviest, in falling order. Of equal ones, the lowest token wins.
void keep_heaviest(Weights& weights, size_t count);

// The first row of some logits, after a penalty, which must not change while this is used.
class Scores {
 public:
  // Of the first `tokens` entries. A model may have more rows than its tokenizer has tokens.
  Scores(const Logits& logits, int tokens, const RepetitionPenalty& penalty);

  // The `count` greatest, and any that tie with the last of them, in the order of their tokens.
  Weights top(size_t count) const;
  // Fills LOGIT_BLOCK places. Those past the last token get minus infinity.
  void read_block(size_t block, float* scores) const;

  std::vector<float> peaks;  // of each block

 private:
  Logits logits_;
  const RepetitionPenalty& penalty_;
};

}  // namespace halfbyte
