// The contract of Qualcomm's stock runner, which backends/qnn/contract.py states. The caller keeps the cache.

#include <cstring>
#include <list>
#include <numeric>

#include "engine.h"

namespace halfbyte {
namespace {

constexpr char PREFILL[] = "prefill_forward", DECODE[] = "kv_forward", STATE_ZEROS[] = "get_state_zeros";
constexpr uint16_t ATTEND = 65535;

// One layer's keys or values, as [rows, past, entry]. Every method is bound to these same bytes.
struct Cache {
  size_t rows, entry;  // keys [1, K, D, past] have K * D rows; values [1, K, past, D] have K. An entry is in bytes
  std::vector<uint8_t> bytes;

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
    method.require(method.inputs() == first_cache + caches + (states ? 1 + states : 0), "take tokens, masks, positions and caches");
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

    tokens.resize(width), positions.resize(width), mask.resize(masks * width * context);
    method.bind(0, tokens.data());
    for (size_t index = 0; index < masks; ++index) method.bind(1 + index, &mask[index * width * context]);
    method.bind(masks + 1, positions.data());
    if (states) method.bind(first_cache + caches, &count);
  }

  std::vector<EValue> run(const Tree& tree, int start) {
    count = tree.tokens.size();
    std::fill(std::copy(tree.tokens.begin(), tree.tokens.end(), tokens.begin()), tokens.end(), 0);
    std::vector<int> parents = tree.parents;
    while (int(parents.size()) < width) parents.push_back(parents.size() - 1);  // the padding follows the last token
    for (int row = 0; row < width; ++row) positions[row] = row ? positions[parents[row]] + 1 : start;
    std::fill(mask.begin(), mask.end(), 0);
    reveal(mask.data(), parents, start, context);
    if (window) reveal(&mask[width * context], parents, start, window);
    return method.run();
  }

  // Lets each new token see the last `span` positions of its own text: the past, those above it, and itself.
  void reveal(uint16_t* rows, const std::vector<int>& parents, int start, int span) const {
    for (int row = 0; row < width; ++row, rows += context) {
      const int oldest = std::max(0, positions[row] + 1 - span);
      std::fill(rows + std::min(oldest, start), rows + start, ATTEND);
      for (int node = row; node >= 0 && positions[node] >= oldest; node = parents[node]) rows[past + node] = ATTEND;
    }
  }

  Method method;
  int window, width, context, past;
  size_t first_cache, caches;
  int32_t count = 0;  // of the tokens that are not padding
  std::vector<int32_t> tokens, positions;
  std::vector<uint16_t> mask;  // [1 or 2, N, C]
};

class ConcatEngine : public Engine {
 public:
  explicit ConcatEngine(Program& program) {
    // In a file for the stock runner's lookahead mode, DECODE is the tree, and one token has a method of its own.
    const std::string single = "forward_1_of_" + std::to_string(passes_.emplace_back(program, DECODE).context);
    const Pass& decode = *(layout_ = program.has(single) ? &passes_.emplace_back(program, single) : &passes_.front());
    passes_.emplace_back(program, PREFILL);
    const Ids sizes = program.constants("get_further_shapes");
    for (size_t at = 0; at + 1 < sizes.size(); at += 2) {
      const std::string name = "forward_" + std::to_string(sizes[at]) + "_of_" + std::to_string(sizes[at + 1]);
      if (program.has(name)) passes_.emplace_back(program, name);  // emulator.pte lists them, and has none
    }
    if (passes_.size() > 2) {
      drafter.emplace(program, 0);
      scale_ = program.value("get_logits_scale").toDouble();
    }
    context = decode.context;
    vocabulary = decode.method.output(0).nbytes() / sizeof(uint16_t) / decode.width;
    const size_t count = decode.caches;
    for (size_t index = 0; index < count; ++index) {
      const TensorInfo info = decode.method.input(decode.first_cache + index);
      const size_t rows = info.sizes()[1] * (index < count / 2 ? info.sizes()[2] : 1);
      caches_.push_back({rows, info.nbytes() / rows / decode.past, std::vector<uint8_t>(info.nbytes())});
      for (Pass& pass : passes_) pass.method.bind(pass.first_cache + index, caches_.back().bytes.data());
    }
    for (const int64_t zero : program.constants(STATE_ZEROS)) {
      const size_t index = decode.first_cache + count + 1 + states_.size();
      states_.emplace_back(decode.method.input(index).nbytes() / sizeof(uint16_t), zero);
      for (Pass& pass : passes_) pass.method.bind(index, states_.back().data());
    }
  }

  // A method has room for a past of C - N only. So at the context's end, tokens go fewer at a time.
  int width() const override {
    int widest = 1;
    for (const Pass& pass : passes_) widest = position <= pass.past ? std::max(widest, pass.width) : widest;
    return widest;
  }

  int64_t step(const int64_t* tokens, int count) override {
    Tree chain = {Ids(tokens, tokens + count), std::vector<int>(count)};
    std::iota(chain.parents.begin(), chain.parents.end(), -1);
    run(chain);
    kept_.resize(count);
    std::iota(kept_.begin(), kept_.end(), 0);
    return likeliest<uint16_t>(outputs_[0], count - 1);  // codes are in the order of their values
  }

  Ids speculate(int64_t token, int most, const Ids& stops) override {
    const Tree tree = drafter->draft(token, std::min(width(), TREE_WIDTH), most - 1);
    run(tree);
    return accept<uint16_t>(tree, outputs_[0], scale_, stops, kept_);
  }

 private:
  // The cheapest method that has room: that of the shortest context, and of those the narrowest.
  Pass& choose(int count) {
    Pass* best = nullptr;
    for (Pass& pass : passes_) {
      if (position > pass.past || count > pass.width) continue;
      if (!best || std::pair(pass.context, pass.width) < std::pair(best->context, best->width)) best = &pass;
    }
    return *best;
  }

  // The last call's entries are written only now, when it is known which method's layout has room for them.
  void run(const Tree& tree) {
    Pass& pass = choose(tree.tokens.size());
    const size_t filled = position - kept_.size();
    for (size_t index = 0; index < caches_.size() && !kept_.empty(); ++index) {
      if (pass.past != layout_->past) caches_[index].lay_out(layout_->past, pass.past, filled);
      const auto* fresh = static_cast<const uint8_t*>(outputs_[1 + index].toTensor().const_data_ptr());
      caches_[index].write(pass.past, filled, fresh, layout_->width, kept_);
    }
    kept_.clear();
    layout_ = &pass;
    outputs_ = pass.run(tree, position);
    for (size_t index = 0; index < states_.size(); ++index) {
      const auto& next = outputs_[1 + caches_.size() + index].toTensor();
      memcpy(states_[index].data(), next.const_data_ptr(), states_[index].size() * sizeof(uint16_t));
    }
  }

  std::list<Pass> passes_;
  Pass* layout_;  // the method that ran last, for which the caches are laid out
  std::vector<EValue> outputs_;  // of that call
  std::vector<int> kept_;  // its tokens that became part of the text
  std::vector<Cache> caches_;
  std::vector<std::vector<uint16_t>> states_;  // of recurrent layers
  double scale_ = 0;  // of the logits' codes
};

}  // namespace

std::unique_ptr<Engine> open_concat(Program& program) {
  if (!program.has(PREFILL) || !program.has(DECODE)) return nullptr;
  return std::make_unique<ConcatEngine>(program);
}

}  // namespace halfbyte
