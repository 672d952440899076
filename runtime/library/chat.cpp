#include "chat.h"

#include <utility>

#include "utf8.h"

namespace halfbyte {
namespace {

constexpr int ANSWER_SHARE = 4;  // before an answer starts, turns are dropped until it has 1 / this of the context

std::unique_ptr<Engine> open_engine(Program& program, const std::string& path) {
  if (auto engine = open_concat(program)) return engine;
  if (auto engine = open_forward(program)) return engine;
  throw Failure(HALFBYTE_BAD_FILE, path + " has neither prefill_forward with kv_forward, nor forward with " +
                                       "get_max_seq_len.\nGive a model.pte that export.llama wrote.");
}

Failure too_long(const std::string& count, int context) {
  const std::string sizes = count + " tokens, but the context holds " + std::to_string(context);
  return Failure(HALFBYTE_TOO_LONG, "The prompt has " + sizes + ". Shorten it.");
}

}  // namespace

Chat::Chat(const Files& files, bool verbose)
    : program(files.program, verbose),
      tokenizer(files),
      settings(files.generation_config, program.constants(program.has("get_eos_ids") ? "get_eos_ids" : "get_eos_id")),
      engine_(open_engine(program, files.program)),
      form_(files.index),
      drops_first_space_(files.index.value("drops_first_space", false)) {
  engine_->choices = std::clamp(files.index.value("token_count", engine_->vocabulary), 1, engine_->vocabulary);
}

// A whole prompt, which must fit.
Ids Chat::encode(Ids ids, const std::string& text) const {
  const size_t context = engine_->context;
  if (text.size() > context * tokenizer.longest_token) throw too_long("over " + std::to_string(context), context);
  for (const int32_t id : tokenizer.encode(text)) ids.push_back(id);
  if (ids.empty()) throw Failure(HALFBYTE_BAD_INPUT, "The prompt has no tokens. Lengthen it.");
  if (ids.size() > context) throw too_long(std::to_string(ids.size()), context);
  for (const int32_t id : ids) {
    if (0 <= id && id < engine_->vocabulary) continue;
    throw Failure(HALFBYTE_BAD_INPUT, "The prompt holds id " + std::to_string(id) + ", but the model has " +
                                          std::to_string(engine_->vocabulary) +
                                          " tokens. Use the bundle's own tokenizer.");
  }
  return ids;
}

void Chat::start(const std::string& system) {
  const std::string escaped = tokenizer.escape_special(system);
  form_.require(escaped);
  encode({}, form_.render(escaped, {}, "?"));
  system_ = escaped;
  reset();
}

// Sets the answer's prompt, without the oldest turns that must go.
// All that follows a dropped turn is read again. So that the next few turns need not be, more go at once.
void Chat::make_room(const std::string& message) {
  const int context = engine_->context, share = context / ANSWER_SHARE;
  const int written = answer_.tokens.size(), limit = settings.get().max_new_tokens;
  const int room = written + std::min(share, limit ? limit - written : share);
  for (int spare = 0;; spare = turns_.size() > 1 ? share : 0) {  // the latest turn goes only if it must
    answer_.prompt = tokenizer.encode(form_.render(system_, turns_, message));
    if (turns_.empty() || int(answer_.prompt.size()) + room + spare <= context) return;
    turns_.pop_front();
    ++answer_.figures.dropped_turns;
  }
}

void Chat::write(const Listener& listener, const std::function<bool()>& go_on) {
  Utf8Stream stream;
  const auto pass_on = [&](const std::string& text) {
    answer_.text += text;
    if (!text.empty()) listener(text);
  };
  int32_t previous = answer_.prompt.back();
  const auto show = [&](int32_t token) {
    pass_on(stream.add(tokenizer.decode(std::exchange(previous, token), token)));
  };
  do write_on(answer_, program, *engine_, settings.get(), cancelled, show);
  while (answer_.figures.end == HALFBYTE_END_CONTEXT && go_on());
  if (answer_.figures.end != HALFBYTE_END_CANCELLED) pass_on(stream.finish());
}

const Answer& Chat::send(const std::string& typed, const Listener& listener) {
  form_.require(system_);
  const std::string message = tokenizer.escape_message(typed);
  encode({}, form_.render(system_, {}, message));  // if it cannot fit alone, no turn is dropped for it
  answer_ = {};
  make_room(message);
  write(listener, [&] {
    if (turns_.empty()) return false;
    make_room(message);
    return true;
  });
  const bool has_extra_space = drops_first_space_ && answer_.text[0] == ' ';
  const std::string said = tokenizer.escape_special(answer_.text.substr(has_extra_space ? 1 : 0));
  if (!said.empty()) turns_.push_back({message, said});
  return answer_;
}

const Answer& Chat::complete(Ids ids, const std::string& text, const Listener& listener) {
  answer_ = {encode(std::move(ids), text), {}, {}, {}};
  write(listener, [] { return false; });
  return answer_;
}

}  // namespace halfbyte
