// Writes a chat as the model's template would. export/app/chat_form.py states this form, and proves it against Jinja.
#pragma once

#include <deque>
#include <optional>
#include <vector>

#include "files.h"

namespace halfbyte {

struct Turn {
  std::string message, answer;
};

class ChatForm {
 public:
  explicit ChatForm(const Json& index);
  // Refuses a chat that this form was not proved for.
  void require(const std::string& system) const;
  // Up to where the answer to `message` starts.
  std::string render(const std::string& system, const std::deque<Turn>& turns, const std::string& message) const;

 private:
  std::string own_text(const char* key) const;
  std::string stripped(std::string_view text, const char* key) const;
  std::string as_remembered(const std::string& answer) const;

  Json form_;
  std::string why_not_;  // if the form is null
};

}  // namespace halfbyte
