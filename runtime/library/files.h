// Finds and checks the files that an app ships. docs/bundle.md describes their index, halfbyte.json.
#pragma once

#include <halfbyte.h>

#include <nlohmann/json.hpp>
#include <string>

namespace halfbyte {

using Json = nlohmann::json;

struct Files {
  std::string program, tokenizer;                                   // paths; the second is empty if there is none
  Json index = Json::object(), generation_config = Json::object();  // empty for a bare .pte
};

// The name of the program that a phone should download, by the index alone.
std::string best_program(const std::string& folder, const halfbyte_options& options);
Files find_files(const std::string& path, const halfbyte_options& options);

}  // namespace halfbyte
