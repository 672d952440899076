// The contract of ExecuTorch's TextLLMRunner. The file keeps the cache.
// forward(tokens int64 [1, S], start position int64 [1]) returns float logits, [1, V] or [1, S, V].

#include "engine.h"

namespace halfbyte {
namespace {

class ForwardEngine : public Engine {
 public:
  ForwardEngine(Program& program, int64_t chunk) : method_(program, "forward") {
    const auto takes = [&](size_t index, size_t rank) {
      return method_.input(index).scalar_type() == ScalarType::Long && method_.input(index).sizes().size() == rank;
    };
    method_.require(method_.inputs() == 2 && takes(0, 2) && takes(1, 1) && method_.input(1).sizes()[0] == 1,
                    "take int64 tokens [1, S] and a start position [1]");
    const auto logits = method_.output(0).sizes();
    method_.require(method_.output(0).scalar_type() == ScalarType::Float && logits.size() > 1, "return float logits");
    // ExecuTorch's own exporter bounds S one below its get_max_seq_len.
    width_ = std::min<int64_t>(chunk, method_.input(0).sizes()[1]);
    method_.require(width_ == 1 || program.constant("enable_dynamic_shape").value_or(0), "take one token, if static");
    context = program.constant("get_max_context_len").value_or(chunk);
    vocabulary = logits[logits.size() - 1];
  }

  int width() const override { return width_; }

  int64_t step(const int64_t* tokens, int count) override {
    int64_t start = position;
    method_.bind(0, const_cast<int64_t*>(tokens), {1, count});
    method_.bind(1, &start);
    const EValue logits = method_.run()[0];
    return likeliest<float>(logits, logits.toTensor().numel() / vocabulary - 1);
  }

 private:
  Method method_;
  int width_;
};

}  // namespace

std::unique_ptr<Engine> open_forward(Program& program) {
  const auto chunk = program.constant("get_max_seq_len");
  if (!program.has("forward") || !chunk) return nullptr;
  return std::make_unique<ForwardEngine>(program, *chunk);
}

}  // namespace halfbyte
