// The command line.
#pragma once

#include <halfbyte.h>

#include <optional>
#include <stdexcept>
#include <string>
#include <vector>

// The request cannot work.
struct Refusal : std::runtime_error {
  using std::runtime_error::runtime_error;
};

// What is not given is left to the library.
struct Options {
  std::string model;
  std::optional<std::string> tokenizer, prompt, system, soc;
  std::vector<int32_t> ids;
  std::optional<std::vector<int32_t>> stops;
  std::optional<float> temperature, top_p, repetition_penalty;
  std::optional<int32_t> top_k;
  int32_t limit = 128, seed = 0;
  bool choose = false, chat = false, speculate = true, verbose = false, help = false;
};

extern const char USAGE[];
Options parse(int argc, char** argv);
