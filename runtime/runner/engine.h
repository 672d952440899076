// The calls that a file answers, whichever contract its methods follow.
#pragma once

#include <algorithm>
#include <memory>

#include "drafter.h"
#include "program.h"

namespace halfbyte {

constexpr int TREE_WIDTH = 16;

struct Engine {
  virtual ~Engine() = default;

  // The most tokens that the next call can read.
  virtual int width() const = 0;
  // Reads tokens at `position`, and returns the likeliest one to follow them.
  virtual int64_t step(const int64_t* tokens, int count) = 0;

  int64_t feed(const Ids& tokens) {
    int64_t next = 0;
    for (int done = 0, count; done < int(tokens.size()); done += count, position += count) {
      count = std::min(width(), int(tokens.size()) - done);
      next = step(&tokens[done], count);
    }
    for (size_t at = 0; drafter && at < tokens.size(); ++at) drafter->read(tokens[at]);
    return next;
  }

  // Reads `token`, and returns from 1 to `most` tokens to follow it, in one call. All but the last are then read too.
  virtual Ids speculate(int64_t token, int most, const Ids& stops) = 0;

  int context = 0, vocabulary = 0, position = 0;
  std::optional<Drafter> drafter;  // `speculate` needs one. A file has none if it cannot check drafts

 protected:
  // Goes down a tree that was run, while it holds the token that is chosen. Fills `path`, and returns those tokens.
  template <typename T>
  Ids accept(const Tree& tree, const EValue& logits, double scale, const Ids& stops, std::vector<int>& path) {
    Ids chosen;
    for (size_t node = 0; node < tree.tokens.size();) {
      path.push_back(node);
      chosen.push_back(likeliest<T>(logits, node));
      if (std::count(stops.begin(), stops.end(), chosen.back())) break;
      const auto follows = [&] { return tree.parents[node] == path.back() && tree.tokens[node] == chosen.back(); };
      while (++node < tree.tokens.size() && !follows()) continue;
    }
    drafter->review(logits.toTensor().const_data_ptr<T>(), vocabulary, scale, path);
    position += path.size();
    return chosen;
  }

  template <typename T>
  int64_t likeliest(const EValue& logits, int row) const {
    const T* first = logits.toTensor().const_data_ptr<T>() + size_t(row) * vocabulary;
    return std::max_element(first, first + vocabulary) - first;
  }
};

// Each is null if the file does not have that contract's methods.
std::unique_ptr<Engine> open_concat(Program& program);
std::unique_ptr<Engine> open_forward(Program& program);

}  // namespace halfbyte
