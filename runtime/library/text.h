// Text to ids and back, through ExecuTorch's tokenizer library.
#pragma once

#include <pytorch/tokenizers/tokenizer.h>

#include <set>

#include "files.h"
#include "program.h"

namespace halfbyte {

class Tokenizer {
 public:
  explicit Tokenizer(const Files& files);

  Ids encode(const std::string& text) const;  // without BOS
  // A token's bytes, which may be part of a character. A special token has none.
  std::string decode(int32_t previous, int32_t token) const;
  // Each keeps the names of some control tokens from becoming those tokens; see runtime/tokenizer/controls.py.
  std::string escape_special(std::string text) const;
  std::string escape_message(const std::string& text) const;

  size_t longest_token;  // in bytes

 private:
  std::unique_ptr<tokenizers::Tokenizer> native_;  // null without a tokenizer file
  bool is_json_;
  std::set<int32_t> silent_;
  std::vector<std::string> special_, markup_;
};

}  // namespace halfbyte
