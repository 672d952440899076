#include "files.h"

#ifdef __ANDROID__
#include <sys/system_properties.h>
#endif

#include <algorithm>
#include <cctype>
#include <cinttypes>
#include <filesystem>
#include <fstream>

#include "error.h"

namespace halfbyte {
namespace {

namespace fs = std::filesystem;

constexpr char INDEX[] = "halfbyte.json";
constexpr int INDEX_VERSION = 1;
#if defined(__x86_64__) && !defined(__ANDROID__)
constexpr bool HAS_EMULATOR = true;
#else
constexpr bool HAS_EMULATOR = false;
#endif

std::ifstream open_file(const fs::path& path) {
  if (!fs::is_regular_file(path)) throw Failure(HALFBYTE_BAD_FILE, path.string() + " is missing, or is not a file.");
  std::ifstream file(path, std::ios::binary);
  if (!file) throw Failure(HALFBYTE_BAD_FILE, "Cannot read " + path.string() + ".");
  return file;
}

Json read_json(const fs::path& path) {
  Json content = Json::parse(open_file(path), nullptr, /*allow_exceptions=*/false);
  if (!content.is_object()) throw Failure(HALFBYTE_BAD_FILE, path.string() + " is not a JSON object. Copy it again.");
  return content;
}

// Fletcher's, as export/app/checksum.py states it.
std::string checksum(std::ifstream& file) {
  uint64_t sum = 0, sum_of_sums = 0;
  for (std::vector<uint32_t> words(1 << 16); file;) {
    char* bytes = reinterpret_cast<char*>(words.data());
    const size_t size = file.read(bytes, 4 * words.size()).gcount(), count = (size + 3) / 4;
    std::fill(bytes + size, bytes + 4 * count, 0);
    for (size_t at = 0; at < count; ++at) sum_of_sums += sum += words[at];
  }
  char digits[33];
  snprintf(digits, sizeof(digits), "%016" PRIx64 "%016" PRIx64, sum, sum_of_sums);
  return digits;
}

// ExecuTorch and its backends trust a file: a wrong byte gives wrong text, or a crash.
std::string checked(const fs::path& folder, const Json& entry) {
  const fs::path path = folder / entry.at("name").get<std::string>();
  std::ifstream file = open_file(path);
  const uintmax_t size = fs::file_size(path), expected = entry.at("bytes");
  if (size != expected) {
    const std::string sizes = std::to_string(size) + " bytes, and should have " + std::to_string(expected);
    throw Failure(HALFBYTE_BAD_FILE, path.string() + " has " + sizes + ". Copy it again.");
  }
  if (checksum(file) != entry.at("checksum")) {
    throw Failure(HALFBYTE_BAD_FILE, path.string() + " is damaged, or is from another export. Copy it again.");
  }
  return path;
}

std::string this_soc() {
#ifdef __ANDROID__
  char model[PROP_VALUE_MAX] = "";
  __system_property_get("ro.soc.model", model);
  return model;
#else
  return "";
#endif
}

// The files that suit the chip, best first. A speed bin, such as SM8750P, has its chip's name and then more.
std::vector<Json> suitable_programs(const Json& programs, const halfbyte_options& options, bool emulates) {
  std::string soc = options.soc ? options.soc : this_soc(), names;
  for (char& letter : soc) letter = std::toupper(uint8_t(letter));
  std::vector<Json> files;
  for (const Json& program : programs) {
    const std::string name = program.at("soc").is_null() ? "" : program.at("soc");
    const bool is_this_chip = soc.rfind(name, 0) == 0 && !std::isdigit(uint8_t(soc[name.size()]));
    if (name.empty() || (is_this_chip && !emulates)) files.push_back(program.at("file"));
    else if (emulates && (is_this_chip || soc.empty()) && !program.at("emulator").is_null())
      files.push_back(program.at("emulator"));
    names += (names.empty() ? "" : ", ") + name;
  }
  if (!files.empty()) return files;
  const std::string here = !soc.empty() ? "this chip is " + soc
                           : emulates   ? "has no file for this machine's emulator"
                                        : "this device does not name its chip (set the `soc` option)";
  throw Failure(HALFBYTE_WRONG_SOC, "This model is for " + names + ", and " + here + ". Add cpu to its --soc_model.");
}

Json read_index(const fs::path& folder) {
  if (!fs::exists(folder / INDEX)) {
    throw Failure(HALFBYTE_BAD_FILE, folder.string() + " has no " + INDEX +
                                         ". Copy it from the bundle, or from a fleet's " +
                                         "ship/. If a bundle has none, pass it to export.llama as --model.");
  }
  Json index = read_json(folder / INDEX);
  if (index.at("format_version") > INDEX_VERSION) {
    throw Failure(HALFBYTE_BAD_FILE, (folder / INDEX).string() + " is from a newer Halfbyte. Upgrade the library.");
  }
  return index;
}

}  // namespace

std::string best_program(const std::string& folder, const halfbyte_options& options) {
  return suitable_programs(read_index(folder).at("programs"), options, /*emulates=*/false).front().at("name");
}

Files find_files(const std::string& path, const halfbyte_options& options) {
  Files files;
  if (!fs::is_directory(path)) {
    files.program = path, files.tokenizer = options.tokenizer ? options.tokenizer : "";
    open_file(files.program);
    if (options.tokenizer) open_file(files.tokenizer);
    return files;
  }
  const fs::path folder = path;
  if (options.tokenizer) throw Failure(HALFBYTE_BAD_INPUT, "A folder has its own tokenizer. Give no other.");
  files.index = read_index(folder);
  files.generation_config = read_json(folder / "generation_config.json");
  const auto programs = suitable_programs(files.index.at("programs"), options, HAS_EMULATOR);
  const auto is_here = [&](const Json& file) { return fs::exists(folder / file.at("name").get<std::string>()); };
  const auto present = std::find_if(programs.begin(), programs.end(), is_here);
  files.program = checked(folder, present == programs.end() ? programs.front() : *present);
  files.tokenizer = checked(folder, files.index.at("tokenizer"));
  return files;
}

}  // namespace halfbyte
