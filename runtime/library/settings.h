// How a chat chooses its tokens.
#pragma once

#include "files.h"
#include "program.h"

namespace halfbyte {

class Settings {
 public:
  // As Transformers reads that file.
  Settings(const Json& generation_config, const Ids& stops);
  Settings(const Settings&) = delete;

  const halfbyte_settings& get() const { return values_; }
  void set(const halfbyte_settings& values);

 private:
  halfbyte_settings values_;
  Ids stops_;  // to which `values_` points
};

}  // namespace halfbyte
