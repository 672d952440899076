/* Chats with a model that Halfbyte exported. docs/library.md is the manual.
 *
 * All text is UTF-8. No call throws or aborts: each returns a status, and halfbyte_error() then has the cause.
 * A chat takes one call at a time, from any thread. Only halfbyte_cancel() may be called during another. */
#ifndef HALFBYTE_H
#define HALFBYTE_H

#include <stdbool.h>
#include <stddef.h>
#include <stdint.h>

#ifdef __cplusplus
extern "C" {
#endif
#pragma GCC visibility push(default)

typedef struct halfbyte_chat halfbyte_chat;

typedef enum {
  HALFBYTE_OK,
  HALFBYTE_BAD_INPUT,   /* an argument cannot work */
  HALFBYTE_BAD_FILE,    /* a file is missing, cut, damaged, or needs a part that this build lacks */
  HALFBYTE_WRONG_SOC,   /* no program here was compiled for this chip */
  HALFBYTE_TOO_LONG,    /* the message does not fit the context, even with no earlier turn */
  HALFBYTE_NO_TEMPLATE, /* the chat template could not be stored as data; use halfbyte_complete() */
  HALFBYTE_BUSY,        /* another call on this chat has not returned */
  HALFBYTE_FAILED       /* ExecuTorch or the backend failed, or memory ran out */
} halfbyte_status;

typedef enum { HALFBYTE_END_STOP, HALFBYTE_END_LIMIT, HALFBYTE_END_CONTEXT, HALFBYTE_END_CANCELLED } halfbyte_end;

typedef struct {
  const char* soc;       /* this phone's chip, such as "SM8650". NULL: Android's ro.soc.model */
  const char* tokenizer; /* the tokenizer file that goes with a bare .pte. NULL: it takes and gives only ids */
  bool verbose;          /* ExecuTorch's log goes to stderr */
} halfbyte_options;

typedef struct {
  float temperature;        /* 0: always the likeliest token */
  int32_t top_k;            /* 0: no limit */
  float top_p;              /* 1: no limit */
  float repetition_penalty; /* 1: none */
  uint32_t seed;            /* random, until it is set */
  int32_t max_new_tokens;   /* in each answer. 0: no limit */
  bool speculate;           /* check several guessed tokens in one call. It does not change the text */
  const int32_t* stop_tokens;
  size_t stop_count;
} halfbyte_settings;

/* Its pointers hold until the next call on the chat. */
typedef struct {
  const char* text;
  halfbyte_end end;
  int32_t dropped_turns; /* the oldest ones, each a message and its answer, that made room for this answer */
  const int32_t* prompt;
  size_t prompt_count;
  size_t cached_count; /* of the prompt's tokens, which were not read again */
  const int32_t* tokens;
  size_t token_count; /* with the stop token, if one came */
  int32_t decode_calls;
  double prefill_seconds, decode_seconds;
  double decode_model_seconds; /* the part of decode_seconds that was spent inside the model */
} halfbyte_answer;

/* Gets the answer as it is written, in whole characters. `text` ends with a NUL, and holds only during the call. */
typedef void (*halfbyte_listener)(const char* text, size_t size, void* user);

/* Which of a fleet's programs this phone should download. `folder` need only hold halfbyte.json.
 * `*name` holds until this thread calls this again. */
halfbyte_status halfbyte_choose(const char* folder, const halfbyte_options* options, const char** name);

/* `path` is the folder of a bundle's shipped files, or a bare .pte. `options` may be NULL. */
halfbyte_status halfbyte_open(const char* path, const halfbyte_options* options, halfbyte_chat** chat);
halfbyte_status halfbyte_close(halfbyte_chat* chat);

/* Starts a new chat. With a NULL or empty `system`, as after opening, the template's own default holds. */
halfbyte_status halfbyte_start(halfbyte_chat* chat, const char* system);
/* Forgets every turn, and keeps the system prompt. */
halfbyte_status halfbyte_reset(halfbyte_chat* chat);
/* Returns once the answer has ended. `listener` and `answer` may be NULL. */
halfbyte_status halfbyte_send(halfbyte_chat* chat, const char* message, halfbyte_listener listener, void* user,
                              halfbyte_answer* answer);
/* Ends the answer that is being written, before the next call of the model. Its text so far stays in the chat. */
void halfbyte_cancel(halfbyte_chat* chat);

/* They start as the bundle's generation_config.json says. Get them, change some, and set them. */
halfbyte_status halfbyte_get_settings(halfbyte_chat* chat, halfbyte_settings* settings);
halfbyte_status halfbyte_set_settings(halfbyte_chat* chat, const halfbyte_settings* settings);

/* Continues `ids` and then `text`, with no template, and outside the chat's turns. Either may be NULL.
 * Control tokens in `text` count as such, so pass each user's message through halfbyte_escape() first. */
halfbyte_status halfbyte_complete(halfbyte_chat* chat, const int32_t* ids, size_t id_count, const char* text,
                                  halfbyte_listener listener, void* user, halfbyte_answer* answer);
/* `*escaped` holds until the next call of this function on the chat. */
halfbyte_status halfbyte_escape(halfbyte_chat* chat, const char* message, const char** escaped);

/* Why this thread's latest call failed. */
const char* halfbyte_error(void);

#pragma GCC visibility pop
#ifdef __cplusplus
}
#endif
#endif
