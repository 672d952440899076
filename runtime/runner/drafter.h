// Guesses a tree of next tokens. runtime/decoding/tree_drafts.py has the method, and does the same on the host.
#pragma once

#include <array>
#include <map>

#include "program.h"

namespace halfbyte {

// The first token follows the text, and each other one follows its parent, which comes before it.
struct Tree {
  Ids tokens;
  std::vector<int> parents;  // -1 for the first
};

class Drafter {
 public:
  static constexpr int ORDER = 3, FOLLOWERS = 8;
  using Context = std::array<int32_t, ORDER>;  // a shorter one has -1 in front
  using Weights = std::vector<std::pair<int32_t, double>>;  // by token

  // A row of the stored table, whose form runtime/model/draft_table.py states.
  struct Row {
    Context context;
    int32_t seen, followers[FOLLOWERS];
  };

  Drafter(const Row* rows, size_t count) : first_(rows), last_(rows + count) {}

  // Takes in a token that the model reads and that was not drafted.
  void read(int64_t token);
  // Up to `width` nodes from `token`, and none more than `depth` below it.
  Tree draft(int64_t token, int width, int depth);
  // Learns from the latest tree's logits, which are codes of this scale. The nodes on `path` were accepted.
  void review(const uint16_t* logits, int vocabulary, double scale, const std::vector<int>& path);

 private:
  struct Followers {
    double seen = 0;
    Weights weights;
  };

  Followers followers(const Context& context) const;
  Weights chances(const Context& recent) const;
  void learn(const Context& recent, const Weights& shares, double weight);

  const Row *first_, *last_;
  std::map<Context, Followers> learnt_;
  Context recent_ = {-1, -1, -1};
  std::vector<Context> contexts_;  // those that end at each node of the latest tree
};

}  // namespace halfbyte
