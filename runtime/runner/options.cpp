#include "options.h"

#include <algorithm>
#include <charconv>
#include <sstream>

namespace halfbyte {

const char USAGE[] = R"(usage: halfbyte_runner MODEL.pte [--ids IDS] [--tokenizer FILE [--prompt TEXT]] [options]

Decodes greedily. The last line of output is a JSON object with the tokens and the timings.

  --ids IDS           the prompt, as token ids with commas between them
  --tokenizer FILE    the bundle's tokenizer.json; the answer is then streamed as text
  --prompt TEXT       text that follows --ids. No BOS or chat template is added
  --max_new_tokens N  default: 128
  --stop IDS          the stop tokens, in place of those in the file; '' for none
  --no_speculate      never check several guessed tokens in one call
  -v, --verbose       show ExecuTorch's log
)";

namespace {

Ids numbers(const std::string& flag, const std::string& text) {
  Ids values;
  std::istringstream items(text);
  for (std::string item; std::getline(items, item, ',');) {
    const char* end = item.data() + item.size();
    const auto read = std::from_chars(item.data(), end, values.emplace_back());
    if (read.ec != std::errc() || read.ptr != end || values.back() < 0) {
      throw Refusal(flag + " holds '" + item + "', which is not a whole number. See --help.");
    }
  }
  return values;
}

}  // namespace

Options parse(int argc, char** argv) {
  Options options;
  for (int index = 1; index < argc; ++index) {
    const std::string word = argv[index];
    std::string flag = word;
    std::replace(flag.begin(), flag.end(), '_', '-');
    const auto value = [&]() -> std::string {
      if (++index == argc) throw Refusal(word + " needs a value. See --help.");
      return argv[index];
    };
    if (flag == "-h" || flag == "--help") {
      options.help = true;
      return options;
    } else if (flag == "-v" || flag == "--verbose") {
      options.verbose = true;
    } else if (flag == "--no-speculate") {
      options.speculate = false;
    } else if (flag == "--ids") {
      options.ids = numbers(word, value());
    } else if (flag == "--stop") {
      options.stops = numbers(word, value());
    } else if (flag == "--tokenizer") {
      options.tokenizer = value();
    } else if (flag == "--prompt") {
      options.prompt = value();
    } else if (flag == "--max-new-tokens") {
      const Ids limit = numbers(word, value());
      if (limit.size() != 1 || limit[0] < 1) throw Refusal(word + " takes one number above 0.");
      options.limit = limit[0];
    } else if (word[0] != '-' && options.model.empty()) {
      options.model = word;
    } else {
      throw Refusal("Unknown argument " + word + ". See --help.");
    }
  }
  if (options.model.empty()) throw Refusal("Name a .pte file. See --help.");
  if (options.ids.empty() && options.prompt.empty()) throw Refusal("The prompt is empty. Give --ids or --prompt.");
  if (!options.prompt.empty() && options.tokenizer.empty()) throw Refusal("--prompt needs --tokenizer.");
  return options;
}

}  // namespace halfbyte
