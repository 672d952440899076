#include "port_memory.h"

#include <algorithm>
#include <cstdlib>
#include <cstring>

#ifdef HALFBYTE_QNN
#include <dlfcn.h>

// From ExecuTorch's QnnExecuTorch.h, which its wheel lacks.
extern "C" {
__attribute__((visibility("default"))) void* QnnExecuTorchAllocCustomMem(size_t bytes, size_t alignment);
__attribute__((visibility("default"))) void QnnExecuTorchAddCustomMemTensorAddr(void* tensor, void* block);
__attribute__((visibility("default"))) void QnnExecuTorchFreeCustomMem(void* block);
}
#endif

namespace halfbyte {

void* PortMemory::allocate_bytes(size_t bytes) {
#ifdef HALFBYTE_QNN
  // Each shared block takes a file descriptor and a mapping on the NPU, so one holds many tensors.
  constexpr size_t SLAB = 16 << 20, ALIGNMENT = 128;
  static const bool has_driver = dlopen("libcdsprpc.so", RTLD_LAZY);  // the emulator lacks it, and would then crash
  for_npu = for_npu && has_driver;
  if (for_npu && used_ + bytes > size_) {
    used_ = 0, size_ = std::max(SLAB, bytes);
    slab_ = static_cast<uint8_t*>(QnnExecuTorchAllocCustomMem(size_, ALIGNMENT));
    if (slab_) blocks_.emplace_back(slab_, QnnExecuTorchFreeCustomMem);
    else for_npu = false;  // it has run out
  }
  if (for_npu) {
    uint8_t* tensor = slab_ + used_;
    used_ += (bytes / ALIGNMENT + 1) * ALIGNMENT;
    QnnExecuTorchAddCustomMemTensorAddr(tensor, slab_);
    return memset(tensor, 0, bytes);
  }
#endif
  void* block = blocks_.emplace_back(calloc(bytes, 1), free).get();
  if (!block) throw std::bad_alloc();
  return block;
}

}  // namespace halfbyte
