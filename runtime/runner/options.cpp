#include "options.h"

#include <algorithm>
#include <sstream>

const char USAGE[] = R"(usage: halfbyte_runner FOLDER --chat [--system TEXT] [--prompt TEXT] [options]
       halfbyte_runner FOLDER [--ids IDS] [--prompt TEXT] [options]
       halfbyte_runner MODEL.pte [--ids IDS] [--tokenizer FILE [--prompt TEXT]] [options]

Runs a bundle's shipped files through libhalfbyte. After each answer comes a line of JSON, with its tokens and timings.

  --chat              each line of stdin is a turn, or else --prompt is the only one
  --system TEXT       the chat's system prompt
  --ids IDS           the prompt, as token ids with commas between them
  --prompt TEXT       text that follows --ids. Without --chat, no BOS or template is added
  --tokenizer FILE    for a bare .pte: the bundle's tokenizer.json; the answer is then streamed as text
  --max_new_tokens N  default: 128
  --temperature T, --top_k K, --top_p P, --repetition_penalty R
                      default: as the folder's generation_config.json says; a bare .pte is greedy
  --seed N            default: 0
  --stop IDS          the stop tokens, in place of those in the file; '' for none
  --soc_model SOC     the chip of a phone that does not report one
  --choose            only print the name of the program that this chip should download
  --no_speculate      never check several guessed tokens in one call
  -v, --verbose       show ExecuTorch's log
)";

namespace {

template <typename Number>
Number number(const std::string& flag, const std::string& text) {
  std::istringstream reader(text);
  Number value;
  if (reader >> value && reader.eof() && value >= 0) return value;
  const char* kind = std::is_integral_v<Number> ? "a whole number" : "a number";
  throw Refusal(flag + " holds '" + text + "', which is not " + kind + " from 0 up. See --help.");
}

std::vector<int32_t> numbers(const std::string& flag, const std::string& text) {
  std::vector<int32_t> values;
  std::istringstream items(text);
  for (std::string item; std::getline(items, item, ',');) values.push_back(number<int32_t>(flag, item));
  return values;
}

void check(const Options& options) {
  const bool is_bare = options.model.size() > 4 && options.model.rfind(".pte") == options.model.size() - 4;
  if (options.model.empty()) throw Refusal("Name a bundle's folder or a .pte file. See --help.");
  if (options.limit < 1) throw Refusal("--max_new_tokens takes one number above 0.");
  if (options.system && !options.chat) throw Refusal("--system is a message in the chat template. Add --chat.");
  if (options.chat && !options.ids.empty()) throw Refusal("--chat takes text. Drop --ids.");
  if (!options.choose && !options.chat && options.ids.empty() && options.prompt.value_or("").empty()) {
    throw Refusal("The prompt is empty. Give --ids, --prompt or --chat.");
  }
  if (options.prompt && is_bare && !options.tokenizer) throw Refusal("--prompt needs --tokenizer.");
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
    if (flag == "-h" || flag == "--help") options.help = true;
    else if (flag == "-v" || flag == "--verbose") options.verbose = true;
    else if (flag == "--choose") options.choose = true;
    else if (flag == "--chat") options.chat = true;
    else if (flag == "--no-speculate") options.speculate = false;
    else if (flag == "--ids") options.ids = numbers(word, value());
    else if (flag == "--stop") options.stops = numbers(word, value());
    else if (flag == "--tokenizer") options.tokenizer = value();
    else if (flag == "--prompt") options.prompt = value();
    else if (flag == "--system") options.system = value();
    else if (flag == "--soc-model") options.soc = value();
    else if (flag == "--max-new-tokens") options.limit = number<int32_t>(word, value());
    else if (flag == "--temperature") options.temperature = number<float>(word, value());
    else if (flag == "--top-k") options.top_k = number<int32_t>(word, value());
    else if (flag == "--top-p") options.top_p = number<float>(word, value());
    else if (flag == "--repetition-penalty") options.repetition_penalty = number<float>(word, value());
    else if (flag == "--seed") options.seed = number<int32_t>(word, value());
    else if (word[0] != '-' && options.model.empty()) options.model = word;
    else throw Refusal("Unknown argument " + word + ". See --help.");
  }
  if (!options.help) check(options);
  return options;
}
