// Guesses a tree of next tokens. runtime/decoding/tree_drafts.py has the method, and does the same on the host.
#pragma once

#include <array>
#include <map>

#include "logits.h"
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

  // A row of the stored table, whose form runtime/model/draft_table.py states.
  struct Row {
    Context context;
    int32_t seen, followers[FOLLOWERS];
  };

  // With the file's table, if it has one, and the `text` so far. Each drafted token adds `cost` to a call that takes 1.
  Drafter(Program& program, const Ids& text, double cost);

  // Up to `width` nodes from `token`, and none more than `depth` below it.
  Tree draft(int32_t token, int width, int depth);
  // Learns from the FOLLOWERS greatest logits after each node of the latest tree. The nodes on `path` were accepted.
  void review(const std::vector<Weights>& likeliest, const std::vector<int>& path);

 private:
  struct Followers {
    double seen = 0;
    Weights weights;
  };

  struct Guess {
    int32_t token;
    int band;
  };

  Followers followers(const Context& context) const;
  Weights chances(const Context& recent) const;
  Guess best_guess(const Context& recent) const;
  Tree chain(int32_t token, int length);
  void learn(const Context& recent, const Weights& shares, double weight);

  const Row *first_ = nullptr, *last_ = nullptr;
  double cost_;
  int run_ = 0;                 // right guesses in a row
  std::vector<double> odds_;    // by band
  std::vector<Guess> guesses_;  // for what follows each node of the latest chain
  std::map<Context, Followers> learnt_;
  Context recent_ = {-1, -1, -1};
  std::vector<Context> contexts_;  // those that end at each node of the latest tree
};

}  // namespace halfbyte
