// An open model and its turns. runtime/decoding/conversation.py keeps a chat by the same rules on the host.
#pragma once

#include "chat_form.h"
#include "decoding.h"
#include "settings.h"
#include "text.h"

namespace halfbyte {

using Listener = std::function<void(const std::string&)>;

class Chat {
 public:
  Chat(const Files& files, bool verbose);

  void start(const std::string& system);
  void reset() { turns_.clear(); }
  const Answer& send(const std::string& message, const Listener& listener);
  const Answer& complete(Ids ids, const std::string& text, const Listener& listener);

  std::atomic<bool> cancelled = false;
  Program program;
  Tokenizer tokenizer;
  Settings settings;

 private:
  Ids encode(Ids ids, const std::string& text) const;
  void make_room(const std::string& message);
  // `go_on` is asked when the context is full. It returns whether it has made room.
  void write(const Listener& listener, const std::function<bool()>& go_on);

  std::unique_ptr<Engine> engine_;
  ChatForm form_;
  bool drops_first_space_;
  std::string system_;
  std::deque<Turn> turns_;
  Answer answer_;
};

}  // namespace halfbyte
