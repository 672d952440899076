/* Stands in for the allocator of a Snapdragon's shared memory, and logs each call. Its blocks do not start as zeros. */
#include <stdio.h>
#include <stdlib.h>
#include <string.h>

static void note(const char* call) {
  FILE* log = fopen(getenv("LOG"), "a");
  fprintf(log, "%s\n", call);
  fclose(log);
}

void* QnnExecuTorchAllocCustomMem(size_t bytes, size_t alignment) {
  note("allocate");
  return memset(aligned_alloc(alignment, bytes), 0xAB, bytes);
}

void QnnExecuTorchAddCustomMemTensorAddr(char* tensor, char* block) { note(tensor >= block ? "add" : "outside"); }

void QnnExecuTorchFreeCustomMem(void* block) {
  note("free");
  free(block);
}
