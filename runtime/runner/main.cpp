// A thin client of libhalfbyte: it streams each answer, and then reports its tokens and timings.

#include <unistd.h>

#include <chrono>
#include <cstdio>
#include <iostream>
#include <memory>

#include "options.h"

namespace {

const char* const ENDS[] = {"stop", "limit", "context", "cancelled"};

void check(halfbyte_status status) {
  if (status == HALFBYTE_FAILED) throw std::runtime_error(halfbyte_error());
  if (status != HALFBYTE_OK) throw Refusal(halfbyte_error());
}

const char* text_of(const std::optional<std::string>& text) { return text ? text->c_str() : nullptr; }

std::string json(const int32_t* ids, size_t count) {
  std::string items;
  for (size_t at = 0; at < count; ++at) items += (at ? ", " : "") + std::to_string(ids[at]);
  return "[" + items + "]";
}

// QNN prints to stdout. This sends that to stderr, and returns the true stdout.
FILE* claim_stdout() {
  FILE* out = fdopen(dup(STDOUT_FILENO), "w");
  dup2(STDERR_FILENO, STDOUT_FILENO);
  setvbuf(out, nullptr, _IONBF, 0);
  return out;
}

void configure(halfbyte_chat* chat, const Options& options) {
  halfbyte_settings settings;
  check(halfbyte_get_settings(chat, &settings));
  if (!settings.temperature && (options.top_k || options.top_p)) settings.temperature = 1;
  settings.temperature = options.temperature.value_or(settings.temperature);
  settings.top_k = options.top_k.value_or(settings.top_k);
  settings.top_p = options.top_p.value_or(settings.top_p);
  settings.repetition_penalty = options.repetition_penalty.value_or(settings.repetition_penalty);
  settings.seed = options.seed, settings.max_new_tokens = options.limit, settings.speculate = options.speculate;
  if (options.stops) settings.stop_tokens = options.stops->data(), settings.stop_count = options.stops->size();
  check(halfbyte_set_settings(chat, &settings));
}

void print(const char* text, size_t size, void* out) { fwrite(text, 1, size, static_cast<FILE*>(out)); }

void report(const halfbyte_answer& answer, double load_seconds, bool has_text, FILE* out) {
  if (has_text) fputs("\n", out);
  if (answer.dropped_turns) fprintf(stderr, "Oldest turns dropped to make room: %d.\n", answer.dropped_turns);
  if (answer.end == HALFBYTE_END_CONTEXT)
    fputs("The context is full. For more, export with a larger --max_seq_len.\n", stderr);
  fprintf(out, R"({"prompt": %s, "tokens": %s, "end": "%s", )", json(answer.prompt, answer.prompt_count).c_str(),
          json(answer.tokens, answer.token_count).c_str(), ENDS[answer.end]);
  fprintf(out, R"("cached": %zu, "dropped_turns": %d, "decode_calls": %d, )", answer.cached_count, answer.dropped_turns,
          answer.decode_calls);
  fprintf(out,
          R"("load_s": %g, "prefill_s": %g, "decode_s": %g, "decode_model_s": %g})"
          "\n",
          load_seconds, answer.prefill_seconds, answer.decode_seconds, answer.decode_model_seconds);
}

void run(const Options& options) {
  FILE* out = claim_stdout();
  const auto began = std::chrono::steady_clock::now();
  const halfbyte_options opening = {text_of(options.soc), text_of(options.tokenizer), options.verbose};
  if (options.choose) {
    const char* name;
    check(halfbyte_choose(options.model.c_str(), &opening, &name));
    fprintf(out, "%s\n", name);
    return;
  }
  halfbyte_chat* chat;
  check(halfbyte_open(options.model.c_str(), &opening, &chat));
  const std::unique_ptr<halfbyte_chat, decltype(&halfbyte_close)> owner(chat, halfbyte_close);
  const double load_seconds = std::chrono::duration<double>(std::chrono::steady_clock::now() - began).count();
  configure(chat, options);

  halfbyte_answer answer;
  if (!options.chat) {
    check(
        halfbyte_complete(chat, options.ids.data(), options.ids.size(), text_of(options.prompt), print, out, &answer));
    return report(answer, load_seconds, options.tokenizer || *answer.text, out);
  }
  const auto send = [&](const std::string& message) {
    check(halfbyte_send(chat, message.c_str(), print, out, &answer));
    report(answer, load_seconds, true, out);
  };
  check(halfbyte_start(chat, text_of(options.system)));
  if (options.prompt) return send(*options.prompt);
  for (std::string line; std::getline(std::cin, line);) {
    if (line.find_first_not_of(" \t\r") != line.npos) send(line.substr(0, line.find_last_not_of('\r') + 1));
  }
}

}  // namespace

int main(int argc, char** argv) {
  try {
    const Options options = parse(argc, argv);
    if (options.help) fputs(USAGE, stdout);
    else run(options);
    return 0;
  } catch (const std::exception& error) {
    fprintf(stderr, "error: %s\n", error.what());
    return dynamic_cast<const Refusal*>(&error) ? 2 : 1;
  }
}
