// A `.pte` and its methods, with ExecuTorch's error codes turned into sentences.
#pragma once

#include <executorch/extension/module/module.h>

#include <cstdint>
#include <optional>
#include <string>
#include <vector>

#include "error.h"
#include "port_memory.h"

namespace halfbyte {

using Ids = std::vector<int32_t>;
using executorch::aten::ScalarType;
using executorch::runtime::EValue;
using executorch::runtime::TensorInfo;

class Program {
 public:
  Program(const std::string& path, bool verbose);
  bool has(const std::string& method);
  Ids constants(const std::string& method);  // empty if the file lacks the method
  std::optional<int32_t> constant(const std::string& method);
  EValue value(const std::string& method);  // of any type

  PortMemory ports;  // it must outlast the methods
  executorch::extension::Module module;
  double busy = 0;  // seconds spent inside methods
};

// A loaded method. Outputs for which the file plans no memory are bound to the program's `ports`.
class Method {
 public:
  Method(Program& program, std::string name);
  size_t inputs() const { return meta_.num_inputs(); }
  size_t outputs() const { return meta_.num_outputs(); }
  TensorInfo input(size_t index) const;
  TensorInfo output(size_t index) const;
  void require(bool holds, const std::string& expectation) const;

  // An input with planned memory is copied now. Any other is read from `data` by every later call.
  void bind(size_t index, void* data, std::vector<int32_t> sizes = {});
  std::vector<EValue> run();

 private:
  Program& program_;
  std::string name_;
  executorch::runtime::MethodMeta meta_;
};

double now();  // in seconds

}  // namespace halfbyte
