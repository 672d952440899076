#include "drafter.h"

#include <algorithm>
#include <cmath>
#include <queue>
#include <tuple>

namespace halfbyte {
namespace {

using Context = Drafter::Context;
using Weights = Drafter::Weights;

constexpr int SHARE_STEPS = 256;
constexpr double SHARPNESS = 2.0, DOUBT = 3.0, PROMPT_WEIGHT = 2.0, ACCEPTED_WEIGHT = 4.0, REJECTED_WEIGHT = 1.5;

Context followed_by(Context context, int64_t token) {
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
  const auto found = std::find_if(weights.begin(), weights.end(), [&](const auto& each) { return each.first == token; });
  if (found == weights.end()) weights.emplace_back(token, weight);
  else found->second += weight;
}

void keep_heaviest(Weights& weights) {
  std::sort(weights.begin(), weights.end(),
            [](const auto& a, const auto& b) { return std::pair(-a.second, a.first) < std::pair(-b.second, b.first); });
  weights.resize(std::min<size_t>(weights.size(), Drafter::FOLLOWERS));
}

// The likeliest tokens of one row of logits, with shares that add up to 1.
Weights likely_tokens(const uint16_t* codes, int vocabulary, double scale) {
  constexpr int BLOCK = 64;  // most blocks hold no candidate, which vector instructions show at once
  Weights top;
  int least = -1;  // that a code must beat
  for (int start = 0; start < vocabulary; start += BLOCK) {
    const int end = std::min(start + BLOCK, vocabulary);
    uint16_t greatest = 0;
    for (int token = start; token < end; ++token) greatest = std::max(greatest, codes[token]);
    if (greatest <= least) continue;
    for (int token = start; token < end; ++token) {
      if (codes[token] > least) top.emplace_back(token, codes[token]);
    }
    keep_heaviest(top);
    if (top.size() == Drafter::FOLLOWERS) least = top.back().second;
  }
  const double peak = top.front().second;
  double total = 0;
  for (auto& [token, share] : top) total += share = std::exp(SHARPNESS * scale * (share - peak));
  for (auto& [token, share] : top) share /= total;
  return top;
}

}  // namespace

Drafter::Followers Drafter::followers(const Context& context) const {
  if (const auto found = learnt_.find(context); found != learnt_.end()) return found->second;
  const Row* row = std::lower_bound(first_, last_, context, [](const Row& a, const Context& b) { return a.context < b; });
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
    keep_heaviest(found.weights);
    learnt_[context] = std::move(found);
  }
}

void Drafter::read(int64_t token) {
  learn(recent_, {{token, 1.0}}, PROMPT_WEIGHT);
  recent_ = followed_by(recent_, token);
}

Tree Drafter::draft(int64_t first, int width, int depth) {
  using Node = std::tuple<double, int, int64_t, int>;  // minus its chance, its parent, its token and its level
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

void Drafter::review(const uint16_t* logits, int vocabulary, double scale, const std::vector<int>& path) {
  for (size_t node = 0; node < contexts_.size(); ++node) {
    const bool accepted = std::count(path.begin(), path.end(), node);
    const Weights shares = likely_tokens(logits + node * vocabulary, vocabulary, scale);
    learn(contexts_[node], shares, accepted ? ACCEPTED_WEIGHT : REJECTED_WEIGHT);
  }
  recent_ = contexts_[path.back()];
}

}  // namespace halfbyte
