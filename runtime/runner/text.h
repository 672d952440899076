// Text to ids and back, through ExecuTorch's tokenizer library where the build found it.
#pragma once

#include <functional>

#include "program.h"

namespace halfbyte {

struct Tokenizer {
  std::function<Ids(const std::string& text)> encode;  // without BOS
  std::function<std::string(int64_t previous, int64_t token)> decode;
};

Tokenizer open_tokenizer(const std::string& path);

}  // namespace halfbyte
