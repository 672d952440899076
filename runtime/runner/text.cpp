#include "text.h"

#ifdef HALFBYTE_TEXT
#include <pytorch/tokenizers/tokenizer.h>

#include <cctype>
#include <filesystem>

// The wheel has this function but not its header. The linker checks the parameters.
namespace executorch::extension::llm {
std::unique_ptr<tokenizers::Tokenizer> load_tokenizer(const std::string& path,
                                                      std::unique_ptr<std::vector<std::string>> special_tokens,
                                                      std::optional<std::string> pattern, size_t bos, size_t eos);
}

// The SentencePiece reader gives a byte token's name, such as <0xF0>, in place of its byte.
static std::string as_byte(const std::string& piece) {
  const bool names_a_byte = piece.size() == 6 && piece.compare(0, 3, "<0x") == 0 && std::isxdigit(uint8_t(piece[3])) &&
                            std::isxdigit(uint8_t(piece[4])) && piece[5] == '>';
  if (!names_a_byte) return piece;
  return std::string(1, char(std::stoi(piece.substr(3, 2), nullptr, 16)));
}

halfbyte::Tokenizer halfbyte::open_tokenizer(const std::string& path) {
  const bool is_json = std::filesystem::path(path).extension() == ".json";
  const std::shared_ptr native = executorch::extension::llm::load_tokenizer(path, nullptr, std::nullopt, 0, 1);
  if (!native) throw Refusal("Cannot read " + path + ". Give the bundle's tokenizer.json.");
  const auto encode = [=](const std::string& text) {
    const auto ids = native->encode(text, 0, 0);
    if (!ids.ok()) throw Refusal(path + " cannot encode the prompt. Give --ids instead.");
    return Ids(ids->begin(), ids->end());
  };
  const auto decode = [=](int64_t previous, int64_t token) {
    // The library would skip every added token, and those include text, such as Gemma 3's line breaks.
    const auto piece = native->decode(previous, token, /*skip_special_tokens=*/false);
    if (!piece.ok()) return std::string("\uFFFD");
    return is_json ? *piece : as_byte(*piece);
  };
  return {encode, decode};
}

#else

halfbyte::Tokenizer halfbyte::open_tokenizer(const std::string&) {
  throw Refusal("This runner was built without a tokenizer library. Give --ids, without --tokenizer.");
}

#endif
