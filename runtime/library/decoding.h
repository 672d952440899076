// Writes one answer, token by token. runtime/decoding/loop.py is the host's loop.
#pragma once

#include <atomic>
#include <functional>

#include "engine.h"

namespace halfbyte {

// An answer, as far as it has come.
struct Answer {
  Ids prompt, tokens;
  std::string text;
  halfbyte_answer figures = {};  // its pointers and their counts are filled in at the end
};

// Adds to `answer.tokens` until it ends, and gives each but a stop token to `show`.
void write_on(Answer& answer, Program& program, Engine& engine, const halfbyte_settings& settings,
              const std::atomic<bool>& cancelled, const std::function<void(int32_t)>& show);

}  // namespace halfbyte
