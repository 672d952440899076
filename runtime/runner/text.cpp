#include "text.h"

#ifdef HALFBYTE_TEXT
#include <pytorch/tokenizers/tokenizer.h>

// The wheel has this function but not its header. The linker checks the parameters.
namespace executorch::extension::llm {
std::unique_ptr<tokenizers::Tokenizer> load_tokenizer(const std::string& path,
                                                      std::unique_ptr<std::vector<std::string>> special_tokens,
                                                      std::optional<std::string> pattern, size_t bos, size_t eos);
}

halfbyte::Tokenizer halfbyte::open_tokenizer(const std::string& path) {
  const std::shared_ptr native = executorch::extension::llm::load_tokenizer(path, nullptr, std::nullopt, 0, 1);
  if (!native) throw Refusal("Cannot read " + path + ". Give the bundle's tokenizer.model or tokenizer.json.");
  const auto encode = [=](const std::string& text) {
    const auto ids = native->encode(text, 0, 0);
    if (!ids.ok()) throw Refusal(path + " cannot encode the prompt. Give --ids instead.");
    return Ids(ids->begin(), ids->end());
  };
  const auto decode = [=](int64_t previous, int64_t token) {
    const auto piece = native->decode(previous, token, /*skip_special_tokens=*/true);
    return piece.ok() ? *piece : "\uFFFD";
  };
  return {encode, decode};
}

#else

halfbyte::Tokenizer halfbyte::open_tokenizer(const std::string&) {
  throw Refusal("This runner was built without a tokenizer library. Give --ids, without --tokenizer.");
}

#endif
