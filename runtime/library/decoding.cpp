#include "decoding.h"

#include "sampler.h"

namespace halfbyte {
namespace {

bool is_stop(const halfbyte_settings& settings, int32_t token) {
  return std::count(settings.stop_tokens, settings.stop_tokens + settings.stop_count, token);
}

// Runs a tree, and goes down it for as long as it holds the token that is chosen. Returns the chosen tokens.
Ids check_tree(const Tree& tree, Engine& engine, Sampler& sampler, std::optional<Drafter>& drafter,
               const halfbyte_settings& settings) {
  const Logits logits = engine.try_tree(tree);
  std::vector<int> path;
  Ids chosen;
  std::vector<Weights> likeliest;
  for (size_t node = 0; node < tree.tokens.size(); ++node) {
    const Scores scores(logits.from_row(node), engine.choices, sampler.penalty);
    if (drafter) likeliest.push_back(scores.top(Drafter::FOLLOWERS));
    const bool follows = node && tree.parents[node] == path.back() && tree.tokens[node] == chosen.back();
    if (node && (!follows || is_stop(settings, chosen.back()))) continue;
    path.push_back(node);
    chosen.push_back(sampler.choose(scores));
  }
  engine.keep(tree, path);
  if (drafter) drafter->review(likeliest, path);
  return chosen;
}

}  // namespace

void write_on(Answer& answer, Program& program, Engine& engine, const halfbyte_settings& settings,
              const std::atomic<bool>& cancelled, const std::function<void(int32_t)>& show) {
  halfbyte_answer& figures = answer.figures;
  const double began = now();
  Ids text = answer.prompt;
  text.insert(text.end(), answer.tokens.begin(), answer.tokens.end());
  engine.reuse(text);
  figures.cached_count = std::min(engine.held.size(), answer.prompt.size());
  figures.end = HALFBYTE_END_CANCELLED;
  Logits logits;
  while (engine.held.size() < text.size() && !cancelled) logits = engine.read_on(text);
  if (cancelled) {
    figures.prefill_seconds += now() - began;
    return;
  }
  Sampler sampler(settings, text);
  std::optional<Drafter> drafter;
  if (settings.speculate && engine.draft_cost < 1) drafter.emplace(program, text, engine.draft_cost);
  Ids chosen = {sampler.choose(Scores(logits, engine.choices, sampler.penalty))};

  const double prefilled = now();
  program.busy = 0;
  const int room = engine.context - engine.position() + 1;  // the last token need not be read
  const int allowed = settings.max_new_tokens ? settings.max_new_tokens - int(answer.tokens.size()) : room + 1;
  for (int left = std::min(room, allowed); !cancelled;) {
    for (const int32_t token : chosen) {
      answer.tokens.push_back(token);
      if (!is_stop(settings, token)) show(token);
    }
    left -= chosen.size();
    const bool stopped = is_stop(settings, chosen.back());
    if (stopped || !left) {
      figures.end = stopped ? HALFBYTE_END_STOP : allowed <= room ? HALFBYTE_END_LIMIT : HALFBYTE_END_CONTEXT;
      break;
    }
    if (cancelled) break;  // by the listener
    const Tree tree =
        drafter ? drafter->draft(chosen.back(), engine.tree_width(), left - 1) : Tree{{chosen.back()}, {-1}};
    chosen = check_tree(tree, engine, sampler, drafter, settings);
    ++figures.decode_calls;
  }
  figures.prefill_seconds += prefilled - began;
  figures.decode_seconds += now() - prefilled;
  figures.decode_model_seconds += program.busy;
}

}  // namespace halfbyte
