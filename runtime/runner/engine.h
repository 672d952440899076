// The calls that a file answers, whichever contract its methods follow.
#pragma once

#include <algorithm>
#include <memory>

#include "program.h"

namespace halfbyte {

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
    return next;
  }

  // Reads `token`, and returns from 1 to `most` tokens to follow it, in one call. All but the last are then read too.
  virtual Ids speculate(int64_t token, int /*most*/, const Ids& /*stops*/) { return {feed({token})}; }

  int context = 0, vocabulary = 0, position = 0;

 protected:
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
