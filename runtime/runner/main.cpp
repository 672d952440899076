// Decodes greedily from a `.pte`, and reports the tokens and the timings.

#include <unistd.h>

#include <cstdio>
#include <cstring>
#include <filesystem>

#include "engine.h"
#include "options.h"
#include "text.h"

namespace halfbyte {
namespace {

std::unique_ptr<Engine> open_engine(Program& program, const std::string& path) {
  if (auto engine = open_concat(program)) return engine;
  if (auto engine = open_forward(program)) return engine;
  throw Refusal(path + " has neither prefill_forward with kv_forward, nor forward with get_max_seq_len.\n" +
                "Give a model.pte that export.llama wrote.");
}

void check_prompt(const Ids& prompt, const Engine& engine) {
  using std::to_string;
  if (prompt.empty()) throw Refusal("The prompt has no tokens. Lengthen it.");
  if (prompt.size() > size_t(engine.context)) {
    throw Refusal("The prompt has " + to_string(prompt.size()) + " tokens, but the context holds " +
                  to_string(engine.context) + ". Shorten it.");
  }
  if (const int64_t id = *std::max_element(prompt.begin(), prompt.end()); id >= engine.vocabulary) {
    throw Refusal("The prompt holds id " + to_string(id) + ", but the model has " + to_string(engine.vocabulary) +
                  " tokens. Use the bundle's own tokenizer.");
  }
}

Ids stop_tokens(Program& program) {
  return program.constants(program.has("get_eos_ids") ? "get_eos_ids" : "get_eos_id");
}

std::string json(const Ids& ids) {
  std::string items;
  for (const int64_t id : ids) items += (items.empty() ? "" : ", ") + std::to_string(id);
  return "[" + items + "]";
}

// QNN prints to stdout. This sends that to stderr, and returns the true stdout.
FILE* claim_stdout() {
  FILE* out = fdopen(dup(STDOUT_FILENO), "w");
  dup2(STDERR_FILENO, STDOUT_FILENO);
  setvbuf(out, nullptr, _IONBF, 0);
  return out;
}

void generate(const Options& options) {
  for (const auto& path : {options.model, options.tokenizer}) {
    if (!path.empty() && !std::filesystem::is_regular_file(path)) throw Refusal(path + " is not a file. See --help.");
  }
  FILE* out = claim_stdout();
  const double began = now();
  Program program(options.model, options.verbose);
  const Tokenizer tokenizer = options.tokenizer.empty() ? Tokenizer() : open_tokenizer(options.tokenizer);
  Ids prompt = options.ids;
  if (!options.prompt.empty()) {
    for (const int64_t id : tokenizer.encode(options.prompt)) prompt.push_back(id);
  }
  const auto engine = open_engine(program, options.model);
  check_prompt(prompt, *engine);
  if (!options.speculate) engine->drafter.reset();
  const Ids stops = options.stops.value_or(stop_tokens(program));

  const double loaded = now();
  Ids tokens = {engine->feed(prompt)};
  const double prefilled = now();
  program.busy = 0;
  const char* end = nullptr;
  int calls = 0;
  int64_t previous = prompt.back();
  for (size_t shown = 0; !end; ++shown) {
    if (shown == tokens.size()) {
      const int most = std::min<int64_t>(options.limit - shown, engine->context - engine->position);
      const Ids more = engine->drafter ? engine->speculate(previous, most, stops) : Ids{engine->feed({previous})};
      tokens.insert(tokens.end(), more.begin(), more.end());
      ++calls;
    }
    const int64_t token = tokens[shown];
    const bool stop = std::count(stops.begin(), stops.end(), token);
    if (tokenizer.decode && !stop) fputs(tokenizer.decode(previous, token).c_str(), out);
    if (stop) end = "stop";
    else if (int64_t(shown) + 1 == options.limit) end = "limit";
    else if (prompt.size() + shown == size_t(engine->context)) end = "context";
    previous = token;
  }
  const double decoded = now();

  if (tokenizer.decode) fputs("\n", out);
  if (!strcmp(end, "context")) fputs("The context is full. For more, export with a larger --max_seq_len.\n", stderr);
  fprintf(out, R"({"prompt": %s, "tokens": %s, "end": "%s", )", json(prompt).c_str(), json(tokens).c_str(), end);
  fprintf(out, R"("decode_calls": %d, )", calls);
  fprintf(out, R"("load_s": %g, "prefill_s": %g, "decode_s": %g, "decode_model_s": %g})" "\n", loaded - began,
          prefilled - loaded, decoded - prefilled, program.busy);
}

}  // namespace
}  // namespace halfbyte

int main(int argc, char** argv) {
  try {
    const auto options = halfbyte::parse(argc, argv);
    if (options.help) fputs(halfbyte::USAGE, stdout);
    else halfbyte::generate(options);
    return 0;
  } catch (const std::exception& error) {
    fprintf(stderr, "error: %s\n", error.what());
    return dynamic_cast<const halfbyte::Refusal*>(&error) ? 2 : 1;
  }
}
