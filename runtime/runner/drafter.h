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

  // With the file's table, if it has one. Each drafted token adds `cost` to a call that takes 1.
  Drafter(Program& program, double cost);

  // Takes in a token that the model reads and that was not drafted.
  void read(int64_t token);
  // Up to `width` nodes from `token`, and none more than `depth` below it.
  Tree draft(int64_t token, int width, int depth);
  // Learns from the latest tree's logits, floats or codes, in units of `scale`. The nodes on `path` were accepted.
  template <typename Logit>
  void review(const Logit* logits, int vocabulary, double scale, const std::vector<int>& path);

 private:
  struct Followers {
    double seen = 0;
    Weights weights;
  };

  struct Guess {
    int64_t token;
    int band;
  };

  Followers followers(const Context& context) const;
  Weights chances(const Context& recent) const;
  Guess best_guess(const Context& recent) const;
  Tree chain(int64_t token, int length);
  void learn(const Context& recent, const Weights& shares, double weight);

  const Row *first_ = nullptr, *last_ = nullptr;
  double cost_;
  int run_ = 0;  // right guesses in a row
  std::vector<double> odds_;  // by band
  std::vector<Guess> guesses_;  // for what follows each node of the latest chain
  std::map<Context, Followers> learnt_;
  Context recent_ = {-1, -1, -1};
  std::vector<Context> contexts_;  // those that end at each node of the latest tree
};

}  // namespace halfbyte
