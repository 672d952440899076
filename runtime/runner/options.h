// The command line.
#pragma once

#include "program.h"

namespace halfbyte {

struct Options {
  std::string model, tokenizer, prompt;
  Ids ids;
  std::optional<Ids> stops;
  int64_t limit = 128;
  bool speculate = true, verbose = false, help = false;
};

extern const char USAGE[];
Options parse(int argc, char** argv);

}  // namespace halfbyte
