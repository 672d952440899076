// The contract of Qualcomm's stock runner, which backends/qnn/contract.py states. The caller keeps the cache.

#include <cstring>
#include <numeric>

#include "engine.h"

namespace halfbyte {
namespace {

constexpr char PREFILL[] = "prefill_forward", DECODE[] = "kv_forward";
constexpr uint16_t ATTEND = 65535;

// One layer's keys or values, as [rows, past, entry]. Both methods are bound to these same bytes.
struct Cache {
  size_t rows, entry;  // keys [1, K, D, past] have K * D rows; values [1, K, past, D] have K. An entry is in bytes
  std::vector<uint8_t> bytes;

  // Moves the rows apart, last first, so that none is overwritten before it has moved.
  void widen(size_t from, size_t to) {
    for (size_t row = rows; row--;) {
      uint8_t* moved = &bytes[row * to * entry];
      memmove(moved, &bytes[row * from * entry], from * entry);
      memset(moved + from * entry, 0, (to - from) * entry);
    }
  }

  // Copies `count` of the `width` entries in each row of a method's output.
  void write(size_t past, size_t position, const uint8_t* fresh, size_t width, size_t count) {
    for (size_t row = 0; row < rows; ++row) {
      memcpy(bytes.data() + (row * past + position) * entry, fresh + row * width * entry, count * entry);
    }
  }
};

// A method, with the inputs that change from call to call.
struct Pass {
  Pass(Program& program, const char* name) : method(program, name) {
    window = program.constant("get_sliding_window").value_or(0);
    const size_t masks = window ? 2 : 1;
    first_cache = masks + 2;
    method.require(method.inputs() == first_cache + method.outputs() - 1, "take tokens, masks, positions and caches");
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
  }

  std::vector<EValue> run(const int64_t* ids, int count, int start) {
    std::fill(std::copy_n(ids, count, tokens.begin()), tokens.end(), 0);
    std::iota(positions.begin(), positions.end(), start);
    std::fill(mask.begin(), mask.end(), 0);
    reveal(mask.data(), start, context);
    if (window) reveal(&mask[width * context], start, window);
    return method.run();
  }

  // Lets each new token see itself and the `span - 1` positions before it.
  void reveal(uint16_t* rows, int start, int span) const {
    for (int row = 0; row < width; ++row) {
      for (int seen = std::max(0, start + row + 1 - span); seen <= start + row; ++seen) {
        rows[row * context + (seen < start ? seen : past + seen - start)] = ATTEND;
      }
    }
  }

  Method method;
  int window, width, context, past;
  size_t first_cache;
  std::vector<int32_t> tokens, positions;
  std::vector<uint16_t> mask;  // [1 or 2, N, C]
};

class ConcatEngine : public Engine {
 public:
  explicit ConcatEngine(Program& program) : prefill_(program, PREFILL), decode_(program, DECODE) {
    context = decode_.context;
    vocabulary = decode_.method.output(0).nbytes() / sizeof(uint16_t);
    const size_t count = decode_.method.outputs() - 1;
    for (size_t index = 0; index < count; ++index) {
      const TensorInfo info = decode_.method.input(decode_.first_cache + index);
      const size_t rows = info.sizes()[1] * (index < count / 2 ? info.sizes()[2] : 1);
      caches_.push_back({rows, info.nbytes() / rows / decode_.past, std::vector<uint8_t>(info.nbytes())});
      for (Pass* pass : {&prefill_, &decode_}) {
        pass->method.bind(pass->first_cache + index, caches_.back().bytes.data());
      }
    }
  }

  int width() const override { return layout_->width; }

  int64_t step(const int64_t* tokens, int count) override {
    if (count == 1) start_decoding();
    Pass& pass = *layout_;
    const auto outputs = pass.run(tokens, count, position);
    // The prefill graph has room for a past of C - N only; beyond that, tokens go one by one.
    if (position + count > prefill_.past) start_decoding();
    const int kept = std::min(count, layout_->past - position);  // nothing reads the context's last entry
    for (size_t index = 0; index < caches_.size(); ++index) {
      const auto* fresh = static_cast<const uint8_t*>(outputs[1 + index].toTensor().const_data_ptr());
      caches_[index].write(layout_->past, position, fresh, pass.width, kept);
    }
    return likeliest<uint16_t>(outputs[0], count - 1);  // codes are in the order of their values
  }

 private:
  void start_decoding() {
    if (layout_ == &decode_) return;
    for (Cache& cache : caches_) cache.widen(prefill_.past, decode_.past);
    layout_ = &decode_;
  }

  Pass prefill_, decode_;
  Pass* layout_ = &prefill_;  // the method for which the caches are laid out
  std::vector<Cache> caches_;
};

}  // namespace

std::unique_ptr<Engine> open_concat(Program& program) {
  if (!program.has(PREFILL) || !program.has(DECODE)) return nullptr;
  return std::make_unique<ConcatEngine>(program);
}

}  // namespace halfbyte
