// Memory for the inputs and outputs of methods. On a Snapdragon it is shared with the NPU, which then copies none of
// it.
#pragma once

#include <cstddef>
#include <cstdint>
#include <memory>
#include <vector>

namespace halfbyte {

class PortMemory {
 public:
  // Zeros, which last as long as this object.
  template <typename T>
  T* allocate(size_t count) {
    return static_cast<T*>(allocate_bytes(count * sizeof(T)));
  }

  bool for_npu = false;

 private:
  void* allocate_bytes(size_t bytes);

  std::vector<std::unique_ptr<void, void (*)(void*)>> blocks_;
  uint8_t* slab_ = nullptr;  // the latest shared block
  size_t used_ = 0, size_ = 0;
};

}  // namespace halfbyte
