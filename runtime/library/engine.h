// The calls that a file answers, whichever contract its methods follow. runtime/engines/engine.py is the host's.
#pragma once

#include <algorithm>
#include <limits>
#include <memory>
#include <numeric>

#include "drafter.h"
#include "logits.h"
#include "program.h"

namespace halfbyte {

constexpr int TREE_WIDTH = 16;

class Engine {
 public:
  virtual ~Engine() = default;

  // Reads the next of the `text` that it holds the start of, in one call. Returns the logits of the last one read.
  Logits read_on(const Ids& text) {
    const auto first = text.begin() + held.size();
    Tree chain = {Ids(first, first + next_count(text.end() - first)), {}};
    std::vector<int> path(chain.tokens.size());
    std::iota(path.begin(), path.end(), 0);
    for (const int node : path) chain.parents.push_back(node - 1);
    const Logits logits = call(chain, /*last_only=*/true);
    keep(chain, path);
    return logits;
  }

  // The logits after each node. `keep` must come next.
  Logits try_tree(const Tree& tree) { return call(tree, /*last_only=*/false); }

  // Takes these nodes of the tree that was tried, from its first down, as the next tokens of the text.
  void keep(const Tree& tree, const std::vector<int>& path) {
    for (const int node : path) held.push_back(tree.tokens[node]);
    kept_ = path;
  }

  // Keeps the start that the cache shares with `text`, but not its last token, whose logits are wanted.
  void reuse(const Ids& text) {
    const int shared = std::mismatch(held.begin(), held.end(), text.begin(), text.end() - 1).first - held.begin();
    rewind(furthest_ - shared <= reach_ ? shared : 0);
  }

  void rewind(int end) {
    const size_t forgotten = position() - end;
    kept_.resize(kept_.size() - std::min(kept_.size(), forgotten));
    held.resize(end);
    if (!end) furthest_ = 0;
  }

  int position() const { return held.size(); }
  virtual int tree_width() const { return TREE_WIDTH; }

  Ids held;  // the tokens in the cache
  int context = 0, vocabulary = 0;
  int choices = 0;        // the first tokens of the vocabulary, which may be chosen. The rest are padding
  double draft_cost = 1;  // what each drafted token adds to a call. At 1, drafts cannot pay. At 0 they are trees

 protected:
  // How many of the tokens that are `left` of a prompt the next call should read.
  virtual int next_count(int left) const = 0;
  virtual Logits run(const Tree& tree, bool last_only) = 0;

  // How far it can go back from the furthest token that it has read. A recurrent state cannot go back at all.
  int reach_ = std::numeric_limits<int>::max();
  std::vector<int> kept_;  // the nodes of the latest call that are the end of `held`

 private:
  Logits call(const Tree& tree, bool last_only) {
    try {
      const Logits logits = run(tree, last_only);
      furthest_ = std::max<int>(furthest_, position() + tree.tokens.size());
      kept_.clear();
      return logits;
    } catch (...) {  // the cache may be half written
      rewind(0);
      throw;
    }
  }

  int furthest_ = 0;
};

// Each is null if the file does not have that contract's methods.
std::unique_ptr<Engine> open_concat(Program& program);
std::unique_ptr<Engine> open_forward(Program& program);

}  // namespace halfbyte
