#include "program.h"

#include <executorch/extension/tensor/tensor_ptr_maker.h>
#include <executorch/runtime/platform/platform.h>

#include <atomic>
#include <chrono>
#include <cstdio>
#include <set>

namespace halfbyte {
namespace {

using executorch::runtime::Error;

// ExecuTorch returns only a code, and gives the cause in its log.
std::atomic<bool> is_verbose;
thread_local struct {
  std::string first_error;
  std::set<std::string> missing_kernels;
} journal;

void record(et_timestamp_t, et_pal_log_level_t level, const char*, const char*, size_t, const char* text, size_t size) {
  const std::string message(text, size);
  if (is_verbose || level == kFatal) fprintf(stderr, "%s\n", message.c_str());
  if (level == kError && journal.first_error.empty()) journal.first_error = message;
  if (message.rfind("Missing operator: [", 0) == 0) journal.missing_kernels.insert(message.substr(message.rfind(' ')));
}

std::string cause(Error error) {
  if (error == Error::OperatorMissing) {
    std::string names;
    for (const auto& name : journal.missing_kernels) names += name;
    return "this build lacks kernels:" + names + "\nBuild it against an ExecuTorch that has them; see docs/library.md.";
  }
  return journal.first_error.empty() ? executorch::runtime::to_string(error) : journal.first_error;
}

void check(Error error, const char* action, const std::string& subject, halfbyte_status status = HALFBYTE_FAILED) {
  const std::string why = error == Error::Ok ? "" : cause(error);
  journal = {};
  if (error != Error::Ok) throw Failure(status, std::string("Cannot ") + action + " " + subject + ": " + why);
}

template <typename T>
T take(executorch::runtime::Result<T> result, const char* action, const std::string& subject) {
  check(result.error(), action, subject);
  return std::move(*result);
}

}  // namespace

Program::Program(const std::string& path, bool verbose) : module(path, executorch::extension::Module::LoadMode::Mmap) {
  is_verbose = verbose;
  [[maybe_unused]] static bool once = register_pal(executorch::runtime::PalImpl::create(record, __FILE__));
  check(module.load(executorch::runtime::Program::Verification::InternalConsistency), "open", path, HALFBYTE_BAD_FILE);
}

bool Program::has(const std::string& method) { return take(module.method_names(), "look for", method).count(method); }

Ids Program::constants(const std::string& method) {
  Ids values;
  if (!has(method)) return values;
  for (const auto& value : take(module.execute(method), "read", method)) {
    if (!value.isScalar()) throw Failure(HALFBYTE_BAD_FILE, method + " must return numbers. Export the model again.");
    values.push_back(value.isBool() ? value.toBool() : value.toInt());
  }
  return values;
}

std::optional<int32_t> Program::constant(const std::string& method) {
  const Ids values = constants(method);
  return values.empty() ? std::nullopt : std::optional(values[0]);
}

EValue Program::value(const std::string& method) { return take(module.execute(method), "read", method).at(0); }

Method::Method(Program& program, std::string name)
    : program_(program), name_(std::move(name)), meta_(take(program.module.method_meta(name_), "find", name_)) {
  check(program.module.load_method(name_), "load", name_, HALFBYTE_BAD_FILE);
  for (size_t index = 0; index < outputs(); ++index) {
    if (output(index).is_memory_planned()) continue;
    const int32_t size = output(index).nbytes();
    const auto bytes =
        executorch::extension::from_blob(program.ports.allocate<uint8_t>(size), {size}, ScalarType::Byte);
    check(program.module.set_output(name_, bytes, index), "bind an output of", name_);
  }
}

TensorInfo Method::input(size_t index) const { return take(meta_.input_tensor_meta(index), "read an input of", name_); }

TensorInfo Method::output(size_t index) const {
  return take(meta_.output_tensor_meta(index), "read an output of", name_);
}

void Method::require(bool holds, const std::string& expectation) const {
  if (holds) return;
  throw Failure(HALFBYTE_BAD_FILE, name_ + " must " + expectation + ". Give a model.pte that export.llama wrote.");
}

void Method::bind(size_t index, void* data, std::vector<int32_t> sizes) {
  const TensorInfo info = input(index);
  if (sizes.empty()) sizes.assign(info.sizes().begin(), info.sizes().end());
  const auto tensor = executorch::extension::from_blob(data, std::move(sizes), info.scalar_type());
  check(program_.module.set_input(name_, tensor, index), "bind an input of", name_);
}

std::vector<EValue> Method::run() {
  const double began = now();
  auto results = take(program_.module.execute(name_), "run", name_);
  program_.busy += now() - began;
  return results;
}

double now() { return std::chrono::duration<double>(std::chrono::steady_clock::now().time_since_epoch()).count(); }

}  // namespace halfbyte
