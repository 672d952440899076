#include "text.h"

#include <pytorch/tokenizers/hf_tokenizer.h>
#include <pytorch/tokenizers/sentencepiece.h>

#include <cctype>
#include <filesystem>

namespace halfbyte {
namespace {

constexpr char MARK[] = "\uFDD1";

// The SentencePiece reader gives a byte token's name, such as <0xF0>, in place of its byte.
std::string as_byte(const std::string& piece) {
  const bool names_a_byte = piece.size() == 6 && piece.compare(0, 3, "<0x") == 0 && std::isxdigit(uint8_t(piece[3])) &&
                            std::isxdigit(uint8_t(piece[4])) && piece[5] == '>';
  if (!names_a_byte) return piece;
  return std::string(1, char(std::stoi(piece.substr(3, 2), nullptr, 16)));
}

std::string with_marks(std::string text, const std::vector<std::string>& names) {
  for (const std::string& name : names) {
    size_t at = text.find(name);
    if (at == text.npos || name.empty()) continue;
    std::string marked;
    size_t copied = 0;
    for (; at != text.npos; at = text.find(name, copied = at)) {
      while ((text[++at] & 0xC0) == 0x80) continue;  // past the name's first character
      marked.append(text, copied, at - copied).append(MARK);
    }
    text = marked.append(text, copied);
  }
  return text;
}

}  // namespace

Tokenizer::Tokenizer(const Files& files)
    : longest_token(files.index.value("longest_token_bytes", size_t(1) << 16)),
      is_json_(std::filesystem::path(files.tokenizer).extension() == ".json"),
      silent_(files.index.value("silent_tokens", std::set<int32_t>())),
      special_(files.index.value("special_names", std::vector<std::string>())),
      markup_(files.index.value("markup_names", std::vector<std::string>())) {
  if (files.tokenizer.empty()) return;
  if (is_json_) native_ = std::make_unique<tokenizers::HFTokenizer>();
  else native_ = std::make_unique<tokenizers::SPTokenizer>();
  if (native_->load(files.tokenizer) != tokenizers::Error::Ok) {
    throw Failure(HALFBYTE_BAD_FILE, "Cannot read " + files.tokenizer + ". Give the bundle's tokenizer.json.");
  }
}

Ids Tokenizer::encode(const std::string& text) const {
  if (text.empty()) return {};
  if (!native_) throw Failure(HALFBYTE_BAD_INPUT, "Text needs a tokenizer. Give the bundle's folder, or only ids.");
  const auto ids = native_->encode(text, 0, 0);
  if (!ids.ok()) throw Failure(HALFBYTE_BAD_INPUT, "The model's tokenizer cannot encode this text.");
  return Ids(ids->begin(), ids->end());
}

std::string Tokenizer::decode(int32_t previous, int32_t token) const {
  if (!native_ || silent_.count(token)) return "";
  if (!is_json_ && token >= native_->vocab_size()) return "\uFFFD";  // that reader would crash
  // The library would skip every added token, and those include text, such as Gemma 3's line breaks.
  const auto piece = native_->decode(previous, token, /*skip_special_tokens=*/false);
  if (!piece.ok()) return "\uFFFD";
  return is_json_ ? *piece : as_byte(*piece);
}

std::string Tokenizer::escape_special(std::string text) const { return with_marks(std::move(text), special_); }

std::string Tokenizer::escape_message(const std::string& text) const {
  if (special_.empty() && markup_.empty()) {
    throw Failure(HALFBYTE_NO_TEMPLATE, "The control tokens are not known. Open the folder of a chat model's bundle.");
  }
  return with_marks(escape_special(text), markup_);
}

}  // namespace halfbyte
