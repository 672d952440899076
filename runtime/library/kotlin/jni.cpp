// The native half of Chat.kt. Text crosses as bytes, since JNI's own strings are not quite UTF-8.

#include <halfbyte.h>
#include <jni.h>

#include <cstring>
#include <iterator>
#include <string>

#define NATIVE(result, name, ...) \
  extern "C" JNIEXPORT result JNICALL Java_halfbyte_Native_##name([[maybe_unused]] JNIEnv* env, jobject, ##__VA_ARGS__)

namespace {

halfbyte_chat* chat_at(jlong handle) { return reinterpret_cast<halfbyte_chat*>(handle); }

std::string from_java(JNIEnv* env, jbyteArray bytes) {
  std::string text(env->GetArrayLength(bytes), 0);
  env->GetByteArrayRegion(bytes, 0, text.size(), reinterpret_cast<jbyte*>(text.data()));
  return text;
}

jbyteArray to_java(JNIEnv* env, const char* text, size_t size) {
  const jbyteArray bytes = env->NewByteArray(size);
  if (bytes) env->SetByteArrayRegion(bytes, 0, size, reinterpret_cast<const jbyte*>(text));
  return bytes;
}

struct Relay {
  JNIEnv* env;
  halfbyte_chat* chat;
  jobject consumer;
  jmethodID accept;
};

// If the app's listener throws, the answer ends, and the exception then reaches the app.
void relay_text(const char* text, size_t size, void* user) {
  const auto& [env, chat, consumer, accept] = *static_cast<Relay*>(user);
  if (env->ExceptionCheck()) return;
  if (const jbyteArray bytes = to_java(env, text, size)) {
    env->CallVoidMethod(consumer, accept, bytes);
    env->DeleteLocalRef(bytes);
  }
  if (env->ExceptionCheck()) halfbyte_cancel(chat);
}

}  // namespace

NATIVE(jint, choose, jbyteArray folder, jbyteArray soc, jobjectArray result) {
  const std::string chip = from_java(env, soc);
  const halfbyte_options options = {chip.empty() ? nullptr : chip.c_str(), nullptr, false};
  const char* name = "";
  const halfbyte_status status = halfbyte_choose(from_java(env, folder).c_str(), &options, &name);
  if (const jbyteArray bytes = to_java(env, name, strlen(name))) env->SetObjectArrayElement(result, 0, bytes);
  return status;
}

NATIVE(jint, open, jbyteArray folder, jbyteArray soc, jlongArray handle) {
  const std::string chip = from_java(env, soc);
  const halfbyte_options options = {chip.empty() ? nullptr : chip.c_str(), nullptr, false};
  halfbyte_chat* chat;
  const halfbyte_status status = halfbyte_open(from_java(env, folder).c_str(), &options, &chat);
  const jlong address = reinterpret_cast<jlong>(chat);
  env->SetLongArrayRegion(handle, 0, 1, &address);
  return status;
}

NATIVE(jint, close, jlong handle) { return halfbyte_close(chat_at(handle)); }
NATIVE(jint, start, jlong handle, jbyteArray system) {
  return halfbyte_start(chat_at(handle), from_java(env, system).c_str());
}
NATIVE(jint, reset, jlong handle) { return halfbyte_reset(chat_at(handle)); }
NATIVE(void, cancel, jlong handle) { halfbyte_cancel(chat_at(handle)); }
NATIVE(jbyteArray, error) { return to_java(env, halfbyte_error(), strlen(halfbyte_error())); }

NATIVE(jint, write, jlong handle, jbyteArray text, jboolean is_rendered, jobject consumer, jdoubleArray figures) {
  halfbyte_chat* chat = chat_at(handle);
  Relay relay = {env, chat, consumer,
                 env->GetMethodID(env->GetObjectClass(consumer), "accept", "(Ljava/lang/Object;)V")};
  const std::string words = from_java(env, text);
  halfbyte_answer got = {};
  const halfbyte_status status = is_rendered
                                     ? halfbyte_complete(chat, nullptr, 0, words.c_str(), relay_text, &relay, &got)
                                     : halfbyte_send(chat, words.c_str(), relay_text, &relay, &got);
  const double values[] = {double(got.end),          double(got.dropped_turns), double(got.prompt_count),
                           double(got.cached_count), double(got.token_count),   got.prefill_seconds,
                           got.decode_seconds};
  if (!env->ExceptionCheck()) env->SetDoubleArrayRegion(figures, 0, std::size(values), values);
  return status;
}

NATIVE(jint, escape, jlong handle, jbyteArray message, jobjectArray result) {
  const char* escaped;
  const halfbyte_status status = halfbyte_escape(chat_at(handle), from_java(env, message).c_str(), &escaped);
  if (status != HALFBYTE_OK) return status;
  if (const jbyteArray bytes = to_java(env, escaped, strlen(escaped))) env->SetObjectArrayElement(result, 0, bytes);
  return status;
}

NATIVE(jint, getSettings, jlong handle, jdoubleArray result) {
  halfbyte_settings got = {};
  const halfbyte_status status = halfbyte_get_settings(chat_at(handle), &got);
  const double values[] = {got.temperature,        double(got.top_k),         got.top_p,
                           got.repetition_penalty, double(int32_t(got.seed)), double(got.max_new_tokens)};
  env->SetDoubleArrayRegion(result, 0, std::size(values), values);
  return status;
}

NATIVE(jint, setSettings, jlong handle, jfloat temperature, jint top_k, jfloat top_p, jfloat penalty, jint seed,
       jint limit) {
  halfbyte_settings old;
  if (const halfbyte_status status = halfbyte_get_settings(chat_at(handle), &old)) return status;
  const halfbyte_settings changed = {temperature, top_k,         top_p,           penalty,       uint32_t(seed),
                                     limit,       old.speculate, old.stop_tokens, old.stop_count};
  return halfbyte_set_settings(chat_at(handle), &changed);
}
