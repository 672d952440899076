// Inside the library a failure is thrown. api.cpp turns it into a return value.
#pragma once

#include <halfbyte.h>

#include <stdexcept>
#include <string>

namespace halfbyte {

struct Failure : std::runtime_error {
  Failure(halfbyte_status status, const std::string& cause) : std::runtime_error(cause), status(status) {}
  halfbyte_status status;
};

}  // namespace halfbyte
