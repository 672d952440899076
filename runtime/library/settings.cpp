#include "settings.h"

#include <cmath>
#include <random>

namespace halfbyte {

Settings::Settings(const Json& config, const Ids& stops) {
  try {
    const auto read = [&](const char* key, auto usual) {
      return config.value(key, Json()).is_null() ? usual : config.at(key).get<decltype(usual)>();
    };
    const bool samples = read("do_sample", false);
    set({samples ? read("temperature", 1.f) : 0, samples ? read("top_k", 50) : 0, read("top_p", 1.f),
         read("repetition_penalty", 1.f), std::random_device()(), 0, true, stops.data(), stops.size()});
  } catch (const std::exception& error) {
    throw Failure(HALFBYTE_BAD_FILE, std::string("In generation_config.json: ") + error.what());
  }
}

void Settings::set(const halfbyte_settings& values) {
  const auto require = [](bool holds, const char* rule) {
    if (!holds) throw Failure(HALFBYTE_BAD_INPUT, rule);
  };
  require(values.temperature >= 0 && std::isfinite(values.temperature),
          "temperature must be 0, for greedy text, or a finite number above it.");
  require(values.top_k >= 0, "top_k must be 0, for no limit, or above it.");
  require(values.top_p > 0 && values.top_p <= 1, "top_p must be above 0 and at most 1.");
  require(values.repetition_penalty > 0 && std::isfinite(values.repetition_penalty),
          "repetition_penalty must be a finite number above 0.");
  require(values.max_new_tokens >= 0, "max_new_tokens must be 0, for no limit, or above it.");
  require(values.stop_tokens || !values.stop_count, "stop_tokens is NULL, but stop_count is not 0.");
  const Ids stops(values.stop_tokens, values.stop_tokens + values.stop_count);
  if (stops != stops_) stops_ = stops;  // else the settings that the app holds still point at them
  values_ = values;
  values_.stop_tokens = stops_.data();
}

}  // namespace halfbyte
