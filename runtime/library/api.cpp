// The C interface. It checks the arguments, lets one call in at a time, and turns exceptions into statuses.

#include "chat.h"
#include "utf8.h"

struct halfbyte_chat : halfbyte::Chat {
  using Chat::Chat;
  std::atomic<bool> is_busy = false;
  std::string escaped;
};

namespace halfbyte {
namespace {

thread_local std::string latest_error;

halfbyte_status failed(halfbyte_status status, const std::string& cause) {
  latest_error = Utf8Stream().add(cause);  // it may quote a file's bytes
  return status;
}

template <typename Work>
halfbyte_status guarded(Work work) {
  try {
    work();
    return HALFBYTE_OK;
  } catch (const Failure& failure) {
    return failed(failure.status, failure.what());
  } catch (const Json::exception& error) {
    return failed(HALFBYTE_BAD_FILE,
                  std::string("A JSON file of the model is damaged. Copy it again. ") + error.what());
  } catch (const std::bad_alloc&) {
    return failed(HALFBYTE_FAILED, "Out of memory.");
  } catch (const std::exception& error) {
    return failed(HALFBYTE_FAILED, error.what());
  }
}

template <typename Work>
halfbyte_status on_chat(halfbyte_chat* chat, Work work) {
  if (!chat) return failed(HALFBYTE_BAD_INPUT, "The chat is NULL.");
  if (chat->is_busy.exchange(true)) return failed(HALFBYTE_BUSY, "Another call on this chat has not returned.");
  const halfbyte_status status = guarded(work);
  chat->is_busy = false;
  return status;
}

template <typename T>
T* given(T* argument, const char* name) {
  if (!argument) throw Failure(HALFBYTE_BAD_INPUT, std::string("`") + name + "` is NULL.");
  return argument;
}

std::string valid_text(const char* text) {
  const std::string whole = text ? text : "";
  if (Utf8Stream().add(whole) != whole) throw Failure(HALFBYTE_BAD_INPUT, "The text is not valid UTF-8.");
  return whole;
}

Listener calling(halfbyte_listener listener, void* user) {
  return [=](const std::string& text) {
    if (listener) listener(text.c_str(), text.size(), user);
  };
}

void describe(const Answer& answer, halfbyte_answer* result) {
  if (!result) return;
  *result = answer.figures;
  result->text = answer.text.c_str();
  result->prompt = answer.prompt.data(), result->prompt_count = answer.prompt.size();
  result->tokens = answer.tokens.data(), result->token_count = answer.tokens.size();
}

}  // namespace
}  // namespace halfbyte

using namespace halfbyte;

halfbyte_status halfbyte_choose(const char* folder, const halfbyte_options* options, const char** name) {
  thread_local std::string chosen;
  return guarded([&] {
    chosen = best_program(given(folder, "folder"), options ? *options : halfbyte_options());
    *given(name, "name") = chosen.c_str();
  });
}

halfbyte_status halfbyte_open(const char* path, const halfbyte_options* options, halfbyte_chat** chat) {
  return guarded([&] {
    *given(chat, "chat") = nullptr;
    const halfbyte_options chosen = options ? *options : halfbyte_options();
    *chat = new halfbyte_chat(find_files(given(path, "path"), chosen), chosen.verbose);
  });
}

halfbyte_status halfbyte_close(halfbyte_chat* chat) {
  const halfbyte_status status = chat ? on_chat(chat, [] {}) : HALFBYTE_OK;
  if (status == HALFBYTE_OK) delete chat;
  return status;
}

halfbyte_status halfbyte_start(halfbyte_chat* chat, const char* system) {
  return on_chat(chat, [&] { chat->start(valid_text(system)); });
}

halfbyte_status halfbyte_reset(halfbyte_chat* chat) {
  return on_chat(chat, [&] { chat->reset(); });
}

halfbyte_status halfbyte_send(halfbyte_chat* chat, const char* message, halfbyte_listener listener, void* user,
                              halfbyte_answer* answer) {
  return on_chat(chat, [&] {
    chat->cancelled = false;
    describe(chat->send(valid_text(given(message, "message")), calling(listener, user)), answer);
  });
}

void halfbyte_cancel(halfbyte_chat* chat) {
  if (chat) chat->cancelled = true;
}

halfbyte_status halfbyte_get_settings(halfbyte_chat* chat, halfbyte_settings* settings) {
  return on_chat(chat, [&] { *given(settings, "settings") = chat->settings.get(); });
}

halfbyte_status halfbyte_set_settings(halfbyte_chat* chat, const halfbyte_settings* settings) {
  return on_chat(chat, [&] { chat->settings.set(*given(settings, "settings")); });
}

halfbyte_status halfbyte_complete(halfbyte_chat* chat, const int32_t* ids, size_t id_count, const char* text,
                                  halfbyte_listener listener, void* user, halfbyte_answer* answer) {
  return on_chat(chat, [&] {
    chat->cancelled = false;
    const Ids start = id_count ? Ids(given(ids, "ids"), ids + id_count) : Ids();
    describe(chat->complete(start, valid_text(text), calling(listener, user)), answer);
  });
}

halfbyte_status halfbyte_escape(halfbyte_chat* chat, const char* message, const char** escaped) {
  return on_chat(chat, [&] {
    chat->escaped = chat->tokenizer.escape_message(valid_text(given(message, "message")));
    *given(escaped, "escaped") = chat->escaped.c_str();
  });
}

const char* halfbyte_error(void) { return latest_error.c_str(); }
