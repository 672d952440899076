// The contract of Qualcomm's stock runner, which backends/qnn/contract.py states. The caller keeps the cache.

#include <cstring>
#include <list>

#include "engine.h"

namespace halfbyte {
namespace {

constexpr char PREFILL[] = "prefill_forward", DECODE[] = "kv_forward", STATE_ZEROS[] = "get_state_zeros";
constexpr uint16_t ATTEND = 65535;

// One layer's keys or values, as [rows, past, entry]. Every method is bound to these same bytes.
struct Cache {
  size_t rows, entry;  // keys [1, K, D, past] have K * D rows; values [1, K, past, D] have K. An entry is in bytes
  uint8_t* bytes;

  // Moves the first `filled` entries of each row, in the order that overwrites none before it has moved.
  void lay_out(size_t from, size_t to, size_t filled) {
    for (size_t step = 0; step < rows; ++step) {
      const size_t row = to > from ? rows - 1 - step : step;
      memmove(&bytes[row * to * entry], &bytes[row * from * entry], filled * entry);
    }
  }

  // Copies these of the `width` entries in each row of a method's output.
  void write(size_t past, size_t position, const uint8_t* fresh, size_t width, const std::vector<int>& nodes) {
    const bool in_a_run = size_t(nodes.back()) + 1 == nodes.size();
    const size_t copies = in_a_run ? 1 : nodes.size(), size = nodes.size() / copies * entry;
    for (size_t row = 0; row < rows; ++row) {
      for (size_t at = 0; at < copies; ++at) {
        memcpy(&bytes[(row * past + position + at) * entry], fresh + (row * width + nodes[at]) * entry, size);
      }
    }
  }
};

// A method, with the inputs that change from call to call.
struct Pass {
  Pass(Program& program, const std::string& name) : method(program, name) {
    const size_t states = program.constants(STATE_ZEROS).size();
    window = program.constant("get_sliding_window").value_or(0);
    const size_t masks = window ? 2 : 1;
    first_cache = masks + 2;
    caches = method.outputs() - 1 - states;
    method.require(method.inputs() == first_cache + caches + (states ? 1 + states : 0),
                   "take tokens, masks, positions and caches");
    const auto shape = method.input(1).sizes();
    method.require(shape.size() == 4, "take a mask [1, 1, N, C]");
    width = shape[2], context = shape[3], past = context - width;
    const auto is = [&](size_t index, ScalarType type) { return method.input(index).scalar_type() == type; };
    method.require(is(0, ScalarType::Int) && is(masks + 1, ScalarType::Int), "take int32 tokens and positions");
    method.require(is(1, ScalarType::UInt16), "take a uint16 mask");
    method.require(method.output(0).scalar_type() == ScalarType::UInt16, "return uint16 logits");
    for (size_t index = 0; index < method.inputs(); ++index) {
      method.require(!method.input(index).is_memory_planned(), "leave the memory of its inputs to the caller");
    }

    tokens = program.ports.allocate<int32_t>(width);
    positions = program.ports.allocate<int32_t>(width);
    count = program.ports.allocate<int32_t>(1);
    method.bind(0, tokens);
    for (size_t index = 0; index < masks; ++index) {
      method.bind(1 + index, mask[index] = program.ports.allocate<uint16_t>(width * context));
    }
    method.bind(masks + 1, positions);
    if (states) method.bind(first_cache + caches, count);
  }

  std::vector<EValue> run(const Tree& tree, int start) {
    *count = tree.tokens.size();
    std::fill(std::copy(tree.tokens.begin(), tree.tokens.end(), tokens), tokens + width, 0);
    std::vector<int> parents = tree.parents;
    while (int(parents.size()) < width) parents.push_back(parents.size() - 1);  // the padding follows the last token
    for (int row = 0; row < width; ++row) positions[row] = row ? positions[parents[row]] + 1 : start;
    reveal(mask[0], parents, start, context);
    if (window) reveal(mask[1], parents, start, window);
    return method.run();
  }

  // Lets each new token see the last `span` positions of its own text: the past, those above it, and itself.
  void reveal(uint16_t* rows, const std::vector<int>& parents, int start, int span) const {
    std::fill_n(rows, width * context, 0);
    for (int row = 0; row < width; ++row, rows += context) {
      const int oldest = std::max(0, positions[row] + 1 - span);
      std::fill(rows + std::min(oldest, start), rows + start, ATTEND);
      for (int node = row; node >= 0 && positions[node] >= oldest; node = parents[node]) rows[past + node] = ATTEND;
    }
  }

  Method method;
  int window, width, context, past;
  size_t first_cache, caches;
  int32_t* count;  // of the tokens that are not padding
  int32_t *tokens, *positions;
  uint16_t* mask[2];  // [N, C] each: for the whole context, and for a window
};

// Of a recurrent layer.
struct State {
  uint16_t* entries;
  size_t size;
  uint16_t zero;
};

class ConcatEngine : public Engine {
 public:
  explicit ConcatEngine(Program& program) {
    program.ports.for_npu = true;
    // In a file for the stock runner's lookahead mode, DECODE is the tree, and one token has a method of its own.
    const std::string single = "forward_1_of_" + std::to_string(passes_.emplace_back(program, DECODE).context);
    const Pass& decode = *(layout_ = program.has(single) ? &passes_.emplace_back(program, single) : &passes_.front());
    passes_.emplace_back(program, PREFILL);
    const Ids sizes = program.constants("get_further_shapes");
    for (size_t at = 0; at + 1 < sizes.size(); at += 2) {
      const std::string name = "forward_" + std::to_string(sizes[at]) + "_of_" + std::to_string(sizes[at + 1]);
      if (program.has(name)) passes_.emplace_back(program, name);  // emulator.pte lists them, and has none
    }
    if (passes_.size() > 2) draft_cost = 0;
    scale_ = program.value("get_logits_scale").toDouble();
    zero_ = program.constant("get_logits_zero_point").value_or(0);
    context = decode.context;
    vocabulary = decode.method.output(0).nbytes() / sizeof(uint16_t) / decode.width;
    const size_t count = decode.caches;
    for (size_t index = 0; index < count; ++index) {
      const TensorInfo info = decode.method.input(decode.first_cache + index);
      const size_t rows = info.sizes()[1] * (index < count / 2 ? info.sizes()[2] : 1);
      caches_.push_back({rows, info.nbytes() / rows / decode.past, program.ports.allocate<uint8_t>(info.nbytes())});
      for (Pass& pass : passes_) pass.method.bind(pass.first_cache + index, caches_.back().bytes);
    }
    for (const uint16_t zero : program.constants(STATE_ZEROS)) {
      const size_t index = decode.first_cache + count + 1 + states_.size();
      const size_t size = decode.method.input(index).nbytes() / sizeof(uint16_t);
      states_.push_back({program.ports.allocate<uint16_t>(size), size, zero});
      for (Pass& pass : passes_) pass.method.bind(index, states_.back().entries);
    }
    if (!states_.empty()) reach_ = 0, draft_cost = 1;
  }

  int tree_width() const override { return next_count(TREE_WIDTH); }

 private:
  // A method has room for a past of C - N only. So at the context's end, tokens go fewer at a time.
  int next_count(int left) const override {
    int widest = 1;
    for (const Pass& pass : passes_) widest = position() <= pass.past ? std::max(widest, pass.width) : widest;
    return std::min(widest, left);
  }

  // The cheapest method that has room: that of the shortest context, and of those the narrowest.
  Pass& choose(int count) {
    Pass* best = nullptr;
    for (Pass& pass : passes_) {
      if (position() > pass.past || count > pass.width) continue;
      if (!best || std::pair(pass.context, pass.width) < std::pair(best->context, best->width)) best = &pass;
    }
    return *best;
  }

  // The last call's entries are written only now, when it is known which method's layout has room for them.
  Logits run(const Tree& tree, bool last_only) override {
    Pass& pass = choose(tree.tokens.size());
    const size_t filled = position() - kept_.size();
    for (size_t index = 0; index < caches_.size(); ++index) {
      if (pass.past != layout_->past) caches_[index].lay_out(layout_->past, pass.past, filled);
      if (kept_.empty()) continue;
      caches_[index].write(pass.past, filled, output<uint8_t>(1 + index), layout_->width, kept_);
    }
    for (size_t index = 0; index < states_.size(); ++index) {
      const State& state = states_[index];
      if (position()) std::copy_n(output<uint16_t>(1 + caches_.size() + index), state.size, state.entries);
      else std::fill_n(state.entries, state.size, state.zero);
    }
    layout_ = &pass;
    outputs_ = pass.run(tree, position());
    const Logits logits = {nullptr, output<uint16_t>(0), vocabulary, scale_, zero_};
    return logits.from_row(last_only ? tree.tokens.size() - 1 : 0);
  }

  template <typename T>
  const T* output(size_t index) const {
    return static_cast<const T*>(outputs_[index].toTensor().const_data_ptr());
  }

  std::list<Pass> passes_;
  Pass* layout_;                 // the method that ran last, for which the caches are laid out
  std::vector<EValue> outputs_;  // of that call
  std::vector<Cache> caches_;
  std::vector<State> states_;
  float scale_;  // of the logits' codes
  int zero_;
};

}  // namespace

std::unique_ptr<Engine> open_concat(Program& program) {
  if (!program.has(PREFILL) || !program.has(DECODE)) return nullptr;
  return std::make_unique<ConcatEngine>(program);
}

}  // namespace halfbyte
