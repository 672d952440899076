// The contract of ExecuTorch's TextLLMRunner. The file keeps the cache.
// forward(tokens int64 [1, S], start position int64 [1]) returns float logits, [1, V] or [1, S, V].
// Our XNNPACK files also have forward_from, whose third input says how many first tokens need no logits.

#include "engine.h"

namespace halfbyte {
namespace {

constexpr char FORWARD[] = "forward", FORWARD_FROM[] = "forward_from";
constexpr double DRAFT_COST = 0.3;  // as in backends/xnnpack/engine.py

class ForwardEngine : public Engine {
 public:
  ForwardEngine(Program& program, int64_t chunk)
      : skips_(program.has(FORWARD_FROM)), method_(program, skips_ ? FORWARD_FROM : FORWARD) {
    const auto takes = [&](size_t index, size_t rank) {
      return method_.input(index).scalar_type() == ScalarType::Long && method_.input(index).sizes().size() == rank;
    };
    method_.require(method_.inputs() == (skips_ ? 3 : 2) && takes(0, 2) && takes(1, 1) && method_.input(1).sizes()[0] == 1,
                    "take int64 tokens [1, S] and a start position [1]");
    const auto logits = method_.output(0).sizes();
    method_.require(method_.output(0).scalar_type() == ScalarType::Float && logits.size() > 1, "return float logits");
    // ExecuTorch's own exporter bounds S one below its get_max_seq_len.
    width_ = std::min<int64_t>(chunk, method_.input(0).sizes()[1]);
    method_.require(width_ == 1 || program.constant("enable_dynamic_shape").value_or(0), "take one token, if static");
    context = program.constant("get_max_context_len").value_or(chunk);
    vocabulary = logits[logits.size() - 1];
    if (skips_ && program.constant("get_reach").value_or(context) >= TREE_WIDTH) drafter.emplace(program, DRAFT_COST);
  }

  int width() const override { return width_; }

  int64_t step(const int64_t* tokens, int count) override {
    const EValue logits = run(tokens, count, count - 1);
    return likeliest<float>(logits, logits.toTensor().numel() / vocabulary - 1);
  }

  Ids speculate(int64_t token, int most, const Ids& stops) override {
    const Tree chain = drafter->draft(token, TREE_WIDTH, most - 1);
    std::vector<int> path;
    return accept<float>(chain, run(chain.tokens.data(), chain.tokens.size(), 0), 1, stops, path);
  }

 private:
  EValue run(const int64_t* tokens, int count, int64_t skipped) {
    int64_t start = position;
    method_.bind(0, const_cast<int64_t*>(tokens), {1, count});
    method_.bind(1, &start);
    if (skips_) method_.bind(2, &skipped);
    return method_.run()[0];
  }

  bool skips_;
  Method method_;
  int width_;
};

}  // namespace

std::unique_ptr<Engine> open_forward(Program& program) {
  const auto chunk = program.constant("get_max_seq_len");
  if (!program.has(FORWARD) || !chunk) return nullptr;
  return std::make_unique<ForwardEngine>(program, *chunk);
}

}  // namespace halfbyte
