/* Uses the C interface as an app does. Its model writes one plain character for each token, and never stops. */
#include <halfbyte.h>
#include <pthread.h>
#include <semaphore.h>
#include <stdatomic.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>

#define CHECK(holds) ((holds) ? 0 : (printf("line %d: %s (%s)\n", __LINE__, #holds, halfbyte_error()), exit(1), 0))
#define OK(call) CHECK((call) == HALFBYTE_OK)

size_t __sanitizer_get_current_allocated_bytes(void);

static halfbyte_chat* chat;
static halfbyte_answer answer;

static void set(int32_t limit, bool speculate) {
  halfbyte_settings settings;
  OK(halfbyte_get_settings(chat, &settings));
  settings.max_new_tokens = limit, settings.speculate = speculate;
  OK(halfbyte_set_settings(chat, &settings));
}

static size_t prompt_for(const char* message) {
  OK(halfbyte_send(chat, message, NULL, NULL, &answer));
  return answer.prompt_count;
}

static sem_t asked, done;
static atomic_int pieces;

static void* canceller(void* unused) {
  sem_wait(&asked);
  CHECK(halfbyte_reset(chat) == HALFBYTE_BUSY && halfbyte_close(chat) == HALFBYTE_BUSY);
  halfbyte_cancel(chat);
  sem_post(&done);
  return unused;
}

static void wait_at_the_fifth(const char* text, size_t size, void* user) {
  CHECK(size == 1 && strlen(text) == 1 && user == &pieces);
  if (++pieces == 5) sem_post(&asked), sem_wait(&done);
}

static void cancel(void) {
  pthread_t thread;
  sem_init(&asked, 0, 0), sem_init(&done, 0, 0);
  pthread_create(&thread, NULL, canceller, NULL);
  set(0, false);
  OK(halfbyte_send(chat, "Hi", wait_at_the_fifth, &pieces, &answer));
  pthread_join(thread, NULL);
  CHECK(answer.end == HALFBYTE_END_CANCELLED && pieces == 5 && answer.decode_calls == 4 && strlen(answer.text) == 5);

  /* The chat goes on as if a limit had ended that answer, and the cancel is spent. */
  char after_cancel[99];
  set(20, true);
  const size_t length = prompt_for("More");
  CHECK(answer.end == HALFBYTE_END_LIMIT && answer.cached_count > 20);
  strcpy(after_cancel, answer.text);
  OK(halfbyte_reset(chat));
  halfbyte_cancel(chat);
  set(5, true), prompt_for("Hi"), set(20, true);
  CHECK(prompt_for("More") == length && !strcmp(answer.text, after_cancel));
}

static void reset(void) {
  set(3, true);
  const size_t plain = prompt_for("Hi");
  OK(halfbyte_start(chat, "Be kind"));
  const size_t first = prompt_for("Hi");
  CHECK(first > plain && prompt_for("Hi") > first);
  OK(halfbyte_reset(chat));
  CHECK(prompt_for("Hi") == first && answer.cached_count == first - 1);
  OK(halfbyte_start(chat, NULL));
  CHECK(prompt_for("Hi") == plain && answer.prefill_seconds > 0 && answer.decode_model_seconds <= answer.decode_seconds);
}

static void errors(void) {
  set(3, true);
  prompt_for("Hi");
  const size_t second = prompt_for("Hi");
  OK(halfbyte_reset(chat));
  prompt_for("Hi");

  char* huge = calloc(1 << 24, 1);
  for (size_t size = 200; size < 1 << 24; size *= 200) {
    memset(huge, 'x', size);
    CHECK(halfbyte_send(chat, huge, NULL, NULL, NULL) == HALFBYTE_TOO_LONG && strstr(halfbyte_error(), "holds 192"));
    CHECK(halfbyte_start(chat, huge) == HALFBYTE_TOO_LONG);
  }
  free(huge);
  const char* invalid[] = {"\xFF", "a\xE4\xBD", "\xC0\x80", "\xED\xA0\x80", "\xF4\x90\x80\x80"};
  for (int at = 0; at < 5; ++at) CHECK(halfbyte_send(chat, invalid[at], NULL, NULL, NULL) == HALFBYTE_BAD_INPUT);
  CHECK(halfbyte_send(chat, NULL, NULL, NULL, NULL) == HALFBYTE_BAD_INPUT);
  CHECK(halfbyte_send(NULL, "Hi", NULL, NULL, NULL) == HALFBYTE_BAD_INPUT);
  CHECK(halfbyte_complete(chat, (int32_t[]){-1}, 1, NULL, NULL, NULL, NULL) == HALFBYTE_BAD_INPUT);
  CHECK(halfbyte_set_settings(chat, &(halfbyte_settings){0}) == HALFBYTE_BAD_INPUT);
  halfbyte_chat* other = chat;
  CHECK(halfbyte_open("/absent", NULL, &other) == HALFBYTE_BAD_FILE && !other);

  const char* escaped;
  OK(halfbyte_escape(chat, "<|done|>", &escaped));
  OK(halfbyte_complete(chat, NULL, 0, escaped, NULL, NULL, &answer));
  CHECK(answer.prompt_count == 8);
  CHECK(prompt_for("Hi") == second && !answer.dropped_turns); /* nothing was lost */
}

static void memory(void) {
  size_t settled = 0, dropped = 0;
  set(4, true);
  for (int turn = 0; turn < 1000; ++turn) {
    char message[99];
    sprintf(message, "Turn %04d: %c", turn, 'A' + turn % 26);
    prompt_for(message);
    dropped += answer.dropped_turns;
    const size_t bytes = __sanitizer_get_current_allocated_bytes();
    if (turn < 200 && bytes > settled) settled = bytes;
    CHECK(bytes < settled + 1024);
  }
  CHECK(dropped > 990);
}

int main(int count, char** words) {
  CHECK(count == 3);
  OK(halfbyte_open(words[1], NULL, &chat));
  const char* name = words[2];
  (!strcmp(name, "cancel") ? cancel : !strcmp(name, "reset") ? reset : !strcmp(name, "errors") ? errors : memory)();
  OK(halfbyte_close(chat));
  puts("passed");
}
