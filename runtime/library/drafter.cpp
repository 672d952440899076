#include "drafter.h"

#include <algorithm>
#include <cmath>
#include <queue>
#include <tuple>

namespace halfbyte {
namespace {

using Context = Drafter::Context;

constexpr int SHARE_STEPS = 256;
constexpr double SHARPNESS = 2.0, DOUBT = 3.0, PROMPT_WEIGHT = 2.0, ACCEPTED_WEIGHT = 4.0, REJECTED_WEIGHT = 1.5;
constexpr int BANDS = 8;
constexpr double RUN = 4.0, MEMORY = 16, LEAST_CHANCE = 0.3;

Context followed_by(Context context, int32_t token) {
  std::copy(context.begin() + 1, context.end(), context.begin());
  context.back() = token;
  return context;
}

// The context, then each shorter end of it, down to none.
std::vector<Context> contexts_of(Context recent) {
  std::vector<Context> contexts = {recent};
  for (int32_t& token : recent) {
    if (token < 0) continue;
    token = -1;
    contexts.push_back(recent);
  }
  return contexts;
}

void add(Weights& weights, int32_t token, double weight) {
  const auto found =
      std::find_if(weights.begin(), weights.end(), [&](const auto& each) { return each.first == token; });
  if (found == weights.end()) weights.emplace_back(token, weight);
  else found->second += weight;
}

// The likeliest tokens, from their logits to shares that add up to 1.
Weights as_shares(Weights top) {
  keep_heaviest(top, Drafter::FOLLOWERS);
  if (top.empty()) return top;
  const double peak = top.front().second;
  double total = 0;
  for (auto& [token, share] : top) total += share = std::exp(SHARPNESS * (share - peak));
  for (auto& [token, share] : top) share /= total;
  return top;
}

}  // namespace

Drafter::Drafter(Program& program, const Ids& text, double cost) : cost_(cost) {
  for (int band = 0; band < BANDS; ++band) odds_.push_back((band + 0.5) / BANDS);
  if (program.has("get_draft_table")) {
    const auto table = program.value("get_draft_table").toTensor();
    first_ = static_cast<const Row*>(table.const_data_ptr());
    last_ = first_ + table.nbytes() / sizeof(Row);
  }
  for (const int32_t token : text) {
    learn(recent_, {{token, 1.0}}, PROMPT_WEIGHT);
    recent_ = followed_by(recent_, token);
  }
}

Drafter::Followers Drafter::followers(const Context& context) const {
  if (const auto found = learnt_.find(context); found != learnt_.end()) return found->second;
  const Row* row =
      std::lower_bound(first_, last_, context, [](const Row& a, const Context& b) { return a.context < b; });
  Followers stored;
  if (row == last_ || row->context != context) return stored;
  stored.seen = row->seen;
  for (const int32_t entry : row->followers) {
    const int share = entry % SHARE_STEPS;
    if (share) stored.weights.emplace_back(entry / SHARE_STEPS, stored.seen * share / (SHARE_STEPS - 1));
  }
  return stored;
}

Weights Drafter::chances(const Context& recent) const {
  Weights chances;
  double left = 1;
  for (const Context& context : contexts_of(recent)) {
    const Followers found = followers(context);
    for (const auto& [token, weight] : found.weights) add(chances, token, left * weight / (found.seen + DOUBT));
    left *= DOUBT / (found.seen + DOUBT);
  }
  return chances;
}

void Drafter::learn(const Context& recent, const Weights& shares, double weight) {
  for (const Context& context : contexts_of(recent)) {
    Followers found = followers(context);
    found.seen += weight;
    for (const auto& [token, share] : shares) add(found.weights, token, weight * share);
    keep_heaviest(found.weights, FOLLOWERS);
    learnt_[context] = std::move(found);
  }
}

Drafter::Guess Drafter::best_guess(const Context& recent) const {
  Weights found = chances(recent);
  keep_heaviest(found, 1);
  const auto [token, chance] = found.empty() ? std::pair(0, 0.0) : found.front();
  const double miss = (1 - chance) / (1 + std::pow(run_ / RUN, 2));
  return {token, std::min(int(BANDS * (1 - miss)), BANDS - 1)};
}

Tree Drafter::chain(int32_t token, int length) {
  for (const Guess& guess : guesses_) {
    const bool right = &guess != &guesses_.back() || guess.token == token;
    odds_[guess.band] += (right - odds_[guess.band]) / MEMORY;
    run_ = right ? run_ + 1 : 0;
  }
  Tree tree = {{token}, {-1}};
  contexts_ = {followed_by(recent_, token)};
  guesses_.clear();
  double chance = 1, expected = 1;
  for (int last = 0;; ++last) {
    const Guess guess = guesses_.emplace_back(best_guess(contexts_.back()));
    chance *= odds_[guess.band];
    if (last + 1 == length || chance <= std::max(cost_ * expected / (1 + cost_ * last), LEAST_CHANCE)) return tree;
    expected += chance;
    tree.tokens.push_back(guess.token);
    tree.parents.push_back(last);
    contexts_.push_back(followed_by(contexts_.back(), guess.token));
  }
}

Tree Drafter::draft(int32_t first, int width, int depth) {
  if (cost_) return chain(first, std::min(width, depth + 1));
  using Node = std::tuple<double, int, int32_t, int>;  // minus its chance, its parent, its token and its level
  std::priority_queue<Node, std::vector<Node>, std::greater<>> waiting;
  waiting.emplace(-1.0, -1, first, 0);
  Tree tree;
  contexts_.clear();
  while (!waiting.empty() && int(tree.tokens.size()) < width) {
    const auto [minus_chance, parent, token, level] = waiting.top();
    waiting.pop();
    contexts_.push_back(followed_by(level ? contexts_[parent] : recent_, token));
    tree.tokens.push_back(token);
    tree.parents.push_back(parent);
    if (level == depth) continue;
    for (const auto& [child, chance] : chances(contexts_.back())) {
      waiting.emplace(minus_chance * chance, tree.tokens.size() - 1, child, level + 1);
    }
  }
  return tree;
}

void Drafter::review(const std::vector<Weights>& likeliest, const std::vector<int>& path) {
  recent_ = contexts_[path.back()];
  if (cost_) guesses_.resize(path.size());
  for (size_t node = 0; node < contexts_.size(); ++node) {
    const bool accepted = std::count(path.begin(), path.end(), node);
    learn(contexts_[node], as_shares(likeliest[node]), accepted ? ACCEPTED_WEIGHT : REJECTED_WEIGHT);
  }
}

}  // namespace halfbyte
