// The contract of ExecuTorch's TextLLMRunner. The file keeps the cache.
// forward(tokens int64 [1, S], start position int64 [1]) returns float logits, [1, V] or [1, S, V].
// Our XNNPACK files also have forward_from, whose third input says how many first tokens need no logits.

#include "engine.h"

namespace halfbyte {
namespace {

constexpr char FORWARD[] = "forward", FORWARD_FROM[] = "forward_from";
constexpr double DRAFT_COST = 0.3;  // as in backends/xnnpack/engine.py
constexpr int CHUNK = 128;  // as in backends/xnnpack/state.py. A longer call is no faster, and would hold up a cancel

class ForwardEngine : public Engine {
 public:
  ForwardEngine(Program& program, int32_t chunk)
      : skips_(program.has(FORWARD_FROM)), method_(program, skips_ ? FORWARD_FROM : FORWARD) {
    const auto takes = [&](size_t index, size_t rank) {
      return method_.input(index).scalar_type() == ScalarType::Long && method_.input(index).sizes().size() == rank;
    };
    method_.require(
        method_.inputs() == (skips_ ? 3 : 2) && takes(0, 2) && takes(1, 1) && method_.input(1).sizes()[0] == 1,
        "take int64 tokens [1, S] and a start position [1]");
    const auto logits = method_.output(0).sizes();
    method_.require(method_.output(0).scalar_type() == ScalarType::Float && logits.size() > 1, "return float logits");
    // ExecuTorch's own exporter bounds S one below its get_max_seq_len.
    width_ = std::min({CHUNK, chunk, method_.input(0).sizes()[1]});
    method_.require(width_ == 1 || program.constant("enable_dynamic_shape").value_or(0), "take one token, if static");
    context = program.constant("get_max_context_len").value_or(chunk);
    vocabulary = logits[logits.size() - 1];
    reach_ = program.constant("get_reach").value_or(context);
    if (skips_ && reach_ >= TREE_WIDTH) draft_cost = DRAFT_COST;
  }

 private:
  // The short chunk comes first, as it does inside one long call.
  int next_count(int left) const override { return (left - 1) % width_ + 1; }

  Logits run(const Tree& chain, bool last_only) override {
    std::vector<int64_t> tokens(chain.tokens.begin(), chain.tokens.end());
    int64_t start = position(), skipped = last_only ? tokens.size() - 1 : 0;
    method_.bind(0, tokens.data(), {1, int32_t(tokens.size())});
    method_.bind(1, &start);
    if (skips_) method_.bind(2, &skipped);
    const auto rows = method_.run()[0].toTensor();
    const Logits logits = {rows.const_data_ptr<float>(), nullptr, vocabulary};
    return logits.from_row(last_only ? rows.numel() / vocabulary - 1 : 0);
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
