// Stands in for the NVIDIA driver, the CUDA runtime and NVML: two cards whose memory is the host's.
// It runs no GPU code. It tells an observer of each launch, copy and wait. Every other entry point
// is generated, and does nothing.

#include <dlfcn.h>

#include <cstdint>
#include <cstdlib>
#include <cstring>
#include <map>
#include <mutex>
#include <string>
#include <vector>

namespace {

constexpr int CARDS = 2, INVALID_CONTEXT = 201, INVALID_HANDLE = 400, INVALID_VALUE = 1;
constexpr size_t MEMORY = size_t{4} << 30;

struct Context { int card; } contexts[CARDS] = {{0}, {1}};
struct Stream { Context* context; };
struct Module { Context* context; const void* image; std::map<std::string, struct Function*> functions; };
struct Function { Module* module; std::string name; unsigned shared_limit = 48 * 1024; };

struct Event {
  const char* kind;
  const char* entry;
  const void* image;
  void* stream;
  void** arguments;
  int card;
  unsigned grid[3], block, shared_memory;
};

int (*observer)(const Event*) = nullptr;
thread_local std::vector<Context*> stack{nullptr};
std::mutex mutex;
std::map<char*, std::pair<size_t, int>> allocations;  // size and card

int report(Event event) {
  event.card = stack.back() ? stack.back()->card : -1;
  return observer ? observer(&event) : 0;
}

int copy(const char* kind, void* target, const void* source, size_t bytes, Stream* stream) {
  memmove(target, source, bytes);
  return report({kind, "", nullptr, stream});
}

template <class V, class W> int give(V* place, W value) {
  *place = value;
  return 0;
}

void* allocate(size_t bytes) { return memset(aligned_alloc(256, (bytes + 256) / 256 * 256), 0, bytes); }

int attribute(int code) {
  static const std::map<int, int> values = {
      {1, 1024}, {2, 1024}, {3, 1024}, {4, 64}, {5, INT32_MAX}, {6, 65535}, {7, 65535}, {8, 48 * 1024}, {10, 32},
      {12, 65536}, {13, 1400000}, {16, 2}, {36, 1200000}, {37, 5120}, {38, 40 << 20}, {39, 2048}, {75, 8}, {76, 0},
      {81, 164 * 1024}, {97, 163 * 1024}, {102, 1}};
  return values.count(code) ? values.at(code) : 0;
}

}  // namespace

extern "C" {

void stand_in_observe(int (*callback)(const Event*)) { observer = callback; }

// The bytes from `address` to the end of its allocation, and that allocation's card; -1 if it is not device memory.
long long stand_in_extent(char* address, int* card) {
  const std::lock_guard<std::mutex> lock(mutex);
  auto found = allocations.upper_bound(address);
  if (found == allocations.begin()) return -1;
  --found;
  *card = found->second.second;
  const long long rest = found->first + found->second.first - address;
  return rest > 0 ? rest : -1;
}

int cuDriverGetVersion(int* version) { return give(version, 12090); }
int cuGetErrorString(int, const char** text) { return give(text, "refused by the stand-in driver"); }
int cuGetErrorName(int, const char** text) { return give(text, "CUDA_ERROR"); }
int cuGetExportTable(void*, void*) { return INVALID_VALUE; }  // NVRTC looks here for the driver's cache
// NVIDIA's Python bindings find every entry point through this.
int cuGetProcAddress_v2(const char* name, void** address, int, uint64_t, int* status) {
  void* self = dlopen("libcuda.so.1", RTLD_NOW);
  *address = dlsym(self, (std::string(name) + "_v2").c_str()) ?: dlsym(self, name);
  return status ? give(status, !*address) : 0;
}
int cuDeviceGetCount(int* count) { return give(count, CARDS); }
int cuDeviceGet(int* card, int index) { return give(card, index); }
int cuDeviceGetName(char* name, int, int) { return strcpy(name, "Stand-in"), 0; }
int cuDeviceGetPCIBusId(char* name, int, int card) { return strcpy(name, card ? "0000:01:00.0" : "0000:00:00.0"), 0; }
int cuDeviceGetAttribute(int* value, int code, int) { return give(value, attribute(code)); }
int cuDeviceTotalMem_v2(size_t* bytes, int) { return give(bytes, MEMORY); }
int cuDeviceCanAccessPeer(int* can, int, int) { return give(can, 1); }
int cuDevicePrimaryCtxGetState(int, unsigned* flags, int* active) { return *flags = 0, give(active, 0); }
int cuDevicePrimaryCtxRetain(Context** context, int card) { return give(context, &contexts[card]); }
int cuCtxGetCurrent(Context** context) { return give(context, stack.back()); }
int cuCtxSetCurrent(Context* context) { return give(&stack.back(), context); }
int cuCtxPushCurrent_v2(Context* context) { return stack.push_back(context), 0; }
int cuCtxPopCurrent_v2(Context** context) { return *context = stack.back(), stack.pop_back(), 0; }
int cuCtxGetDevice(int* card) { return stack.back() ? give(card, stack.back()->card) : INVALID_CONTEXT; }
int cuCtxSynchronize() { return report({"wait", ""}); }

int cuMemGetInfo_v2(size_t* available, size_t* total) { return *available = *total = MEMORY, 0; }
int cuMemAlloc_v2(void** address, size_t bytes) {
  const std::lock_guard<std::mutex> lock(mutex);
  *address = allocate(bytes);
  allocations[static_cast<char*>(*address)] = {bytes, stack.back()->card};
  return 0;
}
int cuMemFree_v2(char* address) {
  const std::lock_guard<std::mutex> lock(mutex);
  if (allocations.erase(address)) free(address);
  return 0;
}
int cuMemGetAllocationGranularity(size_t* bytes, void*, int) { return give(bytes, 256); }
int cuMemCreate(size_t* handle, size_t, void*, uint64_t) { return give(handle, 1); }
int cuMemAddressReserve(void** address, size_t bytes, size_t, void*, uint64_t) { return cuMemAlloc_v2(address, bytes); }
int cuMemAddressFree(char* address, size_t) { return cuMemFree_v2(address); }
int cuPointerGetAttribute(void* value, int code, char* address) {
  int card = 0;
  if (stand_in_extent(address, &card) < 0) return INVALID_VALUE;
  if (code == 1) return give(static_cast<Context**>(value), &contexts[card]);
  return code == 9 ? give(static_cast<int*>(value), card) : INVALID_VALUE;
}
int cuMemHostAlloc(void** address, size_t bytes, unsigned) { return give(address, allocate(bytes)); }
int cuMemcpyHtoDAsync_v2(void* to, void* from, size_t n, Stream* stream) { return copy("upload", to, from, n, stream); }
int cuMemcpyDtoHAsync_v2(void* to, void* from, size_t n, Stream* stream) { return copy("download", to, from, n, stream); }
int cuMemcpyDtoDAsync_v2(void* to, void* from, size_t n, Stream* stream) { return copy("copy", to, from, n, stream); }
int cuMemcpyPeerAsync(void* to, Context*, void* from, Context*, size_t n, Stream* stream) {
  return copy("exchange", to, from, n, stream);
}

int cuStreamCreate(Stream** stream, unsigned) { return give(stream, new Stream{stack.back()}); }
int cuStreamCreateWithPriority(Stream** stream, unsigned, int) { return give(stream, new Stream{stack.back()}); }
int cuStreamGetCtx(Stream* stream, Context** context) { return give(context, stream ? stream->context : stack.back()); }
int cuStreamSynchronize(Stream* stream) { return report({"wait", "", nullptr, stream}); }
int cuEventCreate(void** event, unsigned) { return give(event, new char); }
int cuLaunchHostFunc(Stream*, void (*function)(void*), void* data) { return function(data), 0; }

int cuModuleLoadData(Module** module, const void* image) {
  if (!stack.back()) return INVALID_CONTEXT;
  *module = new Module{stack.back(), image};
  return report({"load", "", image});
}
int cuModuleGetFunction(Function** function, Module* module, const char* name) {
  const std::lock_guard<std::mutex> lock(mutex);
  Function*& known = module->functions[name];
  return give(function, known ? known : known = new Function{module, name});
}
int cuFuncSetAttribute(Function* function, int code, int value) {
  if (code == 8 && value > attribute(97)) return INVALID_VALUE;
  return code == 8 ? give(&function->shared_limit, value) : 0;
}
int cuLaunchKernel(Function* function, unsigned x, unsigned y, unsigned z, unsigned block, unsigned, unsigned,
                   unsigned shared_memory, Stream* stream, void** arguments, void**) {
  if (function->module->context != stack.back() || stream->context != stack.back()) return INVALID_HANDLE;
  if (shared_memory > function->shared_limit) return INVALID_VALUE;
  return report({"launch", function->name.c_str(), function->module->image, stream, arguments, 0, {x, y, z}, block,
                 shared_memory});
}

// The runtime, through which TensorFlow launches most of its own kernels.
struct Dim3 { unsigned x, y, z; };
static thread_local Stream* configured_stream;

void** __cudaRegisterFatBinary(void*) { return new void*; }
int __cudaPushCallConfiguration(Dim3, Dim3, size_t, Stream* stream) { return give(&configured_stream, stream); }
int __cudaPopCallConfiguration(Dim3*, Dim3*, size_t*, Stream** stream) { return give(stream, configured_stream); }
int cudaLaunchKernel(void*, Dim3, Dim3, void**, size_t, Stream* stream) { return report({"launch", "", nullptr, stream}); }
int cudaRuntimeGetVersion(int* version) { return give(version, 12090); }
int cudaGetDeviceCount(int* count) { return give(count, CARDS); }
int cudaGetDevice(int* card) { return give(card, stack.back() ? stack.back()->card : 0); }
int cudaSetDevice(int card) { return give(&stack.back(), &contexts[card]); }
int cudaDeviceGetAttribute(int* value, int code, int) { return give(value, attribute(code)); }
const char* cudaGetErrorString(int) { return "refused by the stand-in driver"; }
int cudaOccupancyMaxActiveBlocksPerMultiprocessorWithFlags(int* blocks, void*, int, size_t, unsigned) {
  return give(blocks, 2);
}

// TensorFlow only sizes its own launches by these two structures, so any positive numbers do.
int cudaGetDeviceProperties_v2(int* properties, int) {
  for (int word = 0; word < 180; ++word) properties[word] = 1024;
  return 0;
}
int cudaFuncGetAttributes(int* attributes, void*) {
  const int leading[] = {0, 0, 0, 0, 0, 0, 1024, 32, 80, 80};  // three size_t; threads, registers, PTX and binary version
  return memcpy(attributes, leading, sizeof(leading)), 0;
}

int cublasCreate_v2(void** handle) { return give(handle, new char); }
int cublasLtCreate(void** handle) { return give(handle, new char); }
const char* nvmlErrorString(int) { return "refused by the stand-in driver"; }

}  // extern "C"
