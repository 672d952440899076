// Makes whole characters of a stream of bytes.
#pragma once

#include <string>
#include <string_view>

namespace halfbyte {

class Utf8Stream {
 public:
  // The characters that these bytes finish. Bytes that can never be one become U+FFFD, as they do in Python.
  std::string add(std::string_view bytes) {
    std::string text;
    for (const char byte : bytes) {
      if (!held_.empty() && !continues(byte)) text += finish();
      held_ += byte;
      if (!length()) text += finish();
      else if (held_.size() == length()) text += held_, held_.clear();
    }
    return text;
  }

  std::string finish() {
    const bool is_cut = !held_.empty();
    held_.clear();
    return is_cut ? "\uFFFD" : "";
  }

 private:
  // Of the character that the first held byte starts; 0 if it starts none.
  size_t length() const {
    const uint8_t first = held_[0];
    return first < 0x80 ? 1 : first < 0xC2 ? 0 : first < 0xE0 ? 2 : first < 0xF0 ? 3 : first < 0xF5 ? 4 : 0;
  }

  // A second byte's range rules out overlong forms, surrogates, and all past U+10FFFF.
  bool continues(uint8_t byte) const {
    const uint8_t first = held_.size() == 1 ? held_[0] : 0;
    const uint8_t low = first == 0xE0 ? 0xA0 : first == 0xF0 ? 0x90 : 0x80;
    const uint8_t high = first == 0xED ? 0x9F : first == 0xF4 ? 0x8F : 0xBF;
    return low <= byte && byte <= high;
  }

  std::string held_;
};

}  // namespace halfbyte
