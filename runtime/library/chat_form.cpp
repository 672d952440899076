#include "chat_form.h"

#include <ctime>

#include "error.h"

namespace halfbyte {
namespace {

constexpr std::string_view DATE = "\uFDD2";  // stands before and after a format for strftime
constexpr char REMEDY[] = " Render chat_template.jinja in the app, and have the library complete that text.";

std::string today(const std::string& format) {
  const time_t seconds = time(nullptr);
  tm parts;
  char text[256];
  return std::string(text, strftime(text, sizeof(text), format.c_str(), localtime_r(&seconds, &parts)));
}

}  // namespace

ChatForm::ChatForm(const Json& index) : form_(index.value("chat", Json())) {
  if (form_.is_null()) why_not_ = index.value("no_chat", "A bare .pte has no chat template.");
}

void ChatForm::require(const std::string& system) const {
  if (form_.is_null()) throw Failure(HALFBYTE_NO_TEMPLATE, why_not_ + REMEDY);
  if (system.empty()) return;
  if (form_.at("before_system").is_null()) {
    throw Failure(HALFBYTE_NO_TEMPLATE,
                  "This model's template has no fixed place for a system prompt. "
                  "Put that text in the first message.");
  }
  for (const Json& each : form_.at("system_keywords")) {
    const std::string keyword = each;
    if (system.find(keyword) == system.npos) continue;
    throw Failure(HALFBYTE_NO_TEMPLATE, "This model's template acts on " + keyword + " in a system prompt." + REMEDY);
  }
}

std::string ChatForm::own_text(const char* key) const {
  std::string text = form_.at(key);
  for (size_t start; (start = text.find(DATE)) != text.npos;) {
    const size_t first = start + DATE.size(), end = std::min(text.find(DATE, first), text.size());
    text.replace(start, end + DATE.size() - start, today(text.substr(first, end - first)));
  }
  return text;
}

std::string ChatForm::stripped(std::string_view text, const char* key) const {
  const Json& strips = form_.at("strips").at(key);
  for (size_t before = text.npos; text.size() != before;) {
    before = text.size();
    for (const Json& each : strips.at("left")) {
      const auto& blank = each.get_ref<const std::string&>();
      if (text.substr(0, blank.size()) == blank) text.remove_prefix(blank.size());
    }
    for (const Json& each : strips.at("right")) {
      const auto& blank = each.get_ref<const std::string&>();
      if (text.size() >= blank.size() && text.substr(text.size() - blank.size()) == blank)
        text.remove_suffix(blank.size());
    }
  }
  return std::string(text);
}

std::string ChatForm::as_remembered(const std::string& answer) const {
  const std::string text = stripped(answer, "assistant");
  if (form_.at("thinking_end").is_null()) return text;
  const std::string end = form_.at("thinking_end");
  const size_t at = text.rfind(end);
  return at == text.npos ? text : stripped(text.substr(at + end.size()), "after_thinking");
}

std::string ChatForm::render(const std::string& system, const std::deque<Turn>& turns,
                             const std::string& message) const {
  std::string text = own_text(system.empty() ? "opening" : "before_system");
  if (!system.empty()) text += stripped(system, "system") + own_text("after_system");
  for (const Turn& turn : turns) {
    text += stripped(turn.message, "user") + own_text("before_answer");
    text += as_remembered(turn.answer) + own_text("after_answer");
  }
  return text + stripped(message, "user") + own_text("ask");
}

}  // namespace halfbyte
