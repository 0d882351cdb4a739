// A libcuda with two cards that runs nothing. It enforces the real one's rules about contexts and shared
// memory, and prints what it is asked to do. Every launch is read as (pointer, float, i64, float).
#include <dlfcn.h>
#include <stdio.h>
#include <string.h>

#include <string>
#include <vector>

enum { SUCCESS = 0, INVALID_VALUE = 1, INVALID_DEVICE = 101, INVALID_IMAGE = 200, INVALID_CONTEXT = 201 };
enum { STATIC_SHARED = 1024, OPT_IN_SHARED = 101376 };

struct Function { long context; int shared_limit; };
thread_local std::vector<long> contexts = {0};

extern "C" {
int cuInit(unsigned) { return SUCCESS; }
int cuDriverGetVersion(int* version) { return *version = 13000, SUCCESS; }
int cuDeviceGetCount(int* count) { return *count = 2, SUCCESS; }
int cuDeviceGet(int* device, int index) { return *device = index, index < 2 ? SUCCESS : INVALID_DEVICE; }
int cuDeviceGetName(char* name, int size, int device) { return snprintf(name, size, "Stand-in %d", device), SUCCESS; }
int cuDeviceTotalMem_v2(size_t* bytes, int) { return *bytes = size_t(24) << 30, SUCCESS; }
int cuGetErrorName(int, const char** text) { return *text = "CUDA_ERROR", SUCCESS; }
int cuGetErrorString(int, const char** text) { return *text = "refused", SUCCESS; }
int cuThreadExchangeStreamCaptureMode(int*) { return SUCCESS; }
int cuGetExportTable(void**, void*) { return INVALID_VALUE; }  // NVRTC looks for the driver's cache

int cuGetProcAddress_v2(const char* name, void** address, int, long, int* status) {
  void* self = dlopen("libcuda.so.1", RTLD_NOW);
  *address = dlsym(self, (std::string(name) + "_v2").c_str()) ?: dlsym(self, name);
  if (status) *status = !*address;
  return SUCCESS;
}

int cuDeviceGetAttribute(int* value, int attribute, int) {
  *value = attribute == 75 ? 8 : attribute == 76 ? 6 : attribute == 16 ? 82 : attribute == 97 ? OPT_IN_SHARED : -1;
  return SUCCESS;
}

int cuDevicePrimaryCtxRetain(long* context, int device) { return *context = (1L << 40) + device, SUCCESS; }
int cuCtxGetCurrent(long* context) { return *context = contexts.back(), SUCCESS; }
int cuCtxSetCurrent(long context) { return contexts.back() = context, SUCCESS; }
int cuCtxPushCurrent_v2(long context) { return contexts.push_back(context), SUCCESS; }
int cuCtxPopCurrent_v2(long* context) { return *context = contexts.back(), contexts.pop_back(), SUCCESS; }

// The map that it writes begins with the matrix's address.
int cuTensorMapEncodeTiled(long* map, int type, int rank, long address, const long* sizes, const long* strides,
                           const int* box, const int* steps, int interleave, int swizzle, int promotion, int fill) {
  printf("map type %d rank %d sizes %ld,%ld stride %ld box %d,%d steps %d,%d options %d,%d,%d,%d\n", type, rank,
         sizes[0], sizes[1], strides[0], box[0], box[1], steps[0], steps[1], interleave, swizzle, promotion, fill);
  return *map = address, SUCCESS;
}

int cuModuleLoadData(long* module, const char* image) {
  puts("load");
  *module = contexts.back();
  return !*module ? INVALID_CONTEXT : memcmp(image, "\177ELF", 4) ? INVALID_IMAGE : SUCCESS;
}

int cuModuleGetFunction(Function** function, long module, const char*) {
  return *function = new Function{module, 48 * 1024 - STATIC_SHARED}, SUCCESS;
}

int cuFuncGetAttribute(int* value, int attribute, Function* function) {
  return *value = attribute == 1 ? STATIC_SHARED : function->shared_limit, SUCCESS;
}

int cuFuncSetAttribute(Function* function, int attribute, int value) {
  if (attribute != 8 || value + STATIC_SHARED > OPT_IN_SHARED) return INVALID_VALUE;
  return function->shared_limit = value, SUCCESS;
}

int cuLaunchKernel(Function* function, unsigned x, unsigned y, unsigned z, unsigned threads, unsigned, unsigned,
                   int shared, long stream, void** args, void**) {
  if (function->context != contexts.back()) return INVALID_CONTEXT;
  if (shared > function->shared_limit) return INVALID_VALUE;
  printf("card %ld grid %u,%u,%u threads %u shared %d stream %lx args %lx %g %ld %g\n", function->context & 1, x, y, z,
         threads, shared, stream, *(long*)args[0], *(float*)args[1], *(long*)args[2], *(float*)args[3]);
  return SUCCESS;
}
}
