// Loads cubins, computes sizes, packs arguments and launches, through the CUDA driver alone.
// Nothing here knows TensorFlow, so it also runs on hosts that have none. Failures throw.
#pragma once

#include <dlfcn.h>

#include <algorithm>
#include <cstdint>
#include <map>
#include <mutex>
#include <stdexcept>
#include <string>
#include <utility>
#include <vector>

namespace lsaccel {

using Handle = void*;  // a context, stream, module or function of the driver

// The driver is found at run time, so that building needs no CUDA toolkit.
class Driver {
 public:
  static const Driver& get() {
    static const Driver driver;
    return driver;
  }

  void check(int result, const char* doing, const std::string& subject = "") const {
    if (result == 0) return;
    const char* text = nullptr;
    error_string(result, &text);
    throw std::runtime_error(std::string("CUDA failed in ") + doing + subject + ": " + (text ? text : "unknown error") +
                             " (" + std::to_string(result) + ")");
  }

 private:
  static void* open() {
    void* library = dlopen("libcuda.so.1", RTLD_NOW);
    if (!library) throw std::runtime_error(std::string("cannot load the NVIDIA driver: ") + dlerror());
    return library;
  }

  template <class... Arguments>
  struct Entry {
    Entry(void* library, const char* name) : call(reinterpret_cast<int (*)(Arguments...)>(dlsym(library, name))) {
      if (!call) throw std::runtime_error(std::string("the NVIDIA driver lacks ") + name + "; update it");
    }
    int operator()(Arguments... arguments) const { return call(arguments...); }
    int (*call)(Arguments...);
  };

  void* library_ = open();

 public:
  Entry<int, const char**> error_string{library_, "cuGetErrorString"};
  Entry<Handle, Handle*> stream_context{library_, "cuStreamGetCtx"};
  Entry<Handle> push_context{library_, "cuCtxPushCurrent_v2"};
  Entry<Handle*> pop_context{library_, "cuCtxPopCurrent_v2"};
  Entry<Handle*, const void*> load_module{library_, "cuModuleLoadData"};
  Entry<Handle*, Handle, const char*> find_function{library_, "cuModuleGetFunction"};
  Entry<Handle, int, int> set_function_attribute{library_, "cuFuncSetAttribute"};
  Entry<void*, const void*, size_t, Handle> copy{library_, "cuMemcpyDtoDAsync_v2"};
  Entry<Handle, unsigned, unsigned, unsigned, unsigned, unsigned, unsigned, unsigned, Handle, void**, void**> launch{
      library_, "cuLaunchKernel"};
};

// Makes a stream's context current for a scope. A worker thread may last have served another GPU.
class StreamContext {
 public:
  explicit StreamContext(Handle stream) {
    driver.check(driver.stream_context(stream, &context), "finding a stream's context");
    driver.check(driver.push_context(context), "entering a stream's context");
  }
  StreamContext(const StreamContext&) = delete;
  ~StreamContext() { driver.pop_context(&context); }

  const Driver& driver = Driver::get();
  Handle context = nullptr;
};

inline void copy_on_device(Handle stream, void* target, const void* source, size_t bytes) {
  if (bytes == 0) return;
  const StreamContext scope(stream);
  scope.driver.check(scope.driver.copy(target, source, bytes, stream), "copying a tensor");
}

// Compiled images by name, each loaded at most once into a context. A graph holds only the name.
class Images {
 public:
  static Images& get() {
    static Images* images = new Images;  // never destroyed: other threads may launch during exit
    return *images;
  }

  void add(const std::string& name, std::string cubin) {
    const std::lock_guard<std::mutex> lock(mutex_);
    cubins_.emplace(name, std::move(cubin));
  }

  Handle function(const StreamContext& scope, const std::string& name, const std::string& entry, int shared_memory) {
    const std::lock_guard<std::mutex> lock(mutex_);
    const auto cubin = cubins_.find(name);
    if (cubin == cubins_.end()) {
      throw std::runtime_error("kernel " + name + " was not compiled in this process. A graph that holds fused "
                               "kernels cannot be exported: build the model again and load its weights");
    }
    const Driver& driver = scope.driver;
    Handle& module = modules_[{scope.context, name}];
    if (!module) driver.check(driver.load_module(&module, cubin->second.data()), "loading ", name);
    Handle function = nullptr;
    driver.check(driver.find_function(&function, module, entry.c_str()), "finding ", entry);
    int& limit = shared_memory_limits_[function];
    if (shared_memory > limit) {
      driver.check(driver.set_function_attribute(function, kMaxDynamicSharedMemory, shared_memory),
                   "reserving shared memory for ", entry);
      limit = shared_memory;
    }
    return function;
  }

 private:
  static constexpr int kMaxDynamicSharedMemory = 8;

  std::mutex mutex_;
  std::map<std::string, std::string> cubins_;
  std::map<std::pair<Handle, std::string>, Handle> modules_;
  std::map<Handle, int> shared_memory_limits_;
};

// The steps of a size program; `Step` in sizes.py.
enum Step : int32_t { kLiteral, kDimension, kAdd, kSubtract, kMultiply, kFloorDivide, kMinimum };

// Runs a postfix program of (step, operand) pairs, in 64 bits, and returns its stack.
inline std::vector<int64_t> evaluate(const int32_t* program, size_t length, const std::vector<int32_t>& dimensions) {
  std::vector<int64_t> stack;
  stack.reserve(length / 2);
  for (size_t at = 0; at + 1 < length; at += 2) {
    const int32_t step = program[at], operand = program[at + 1];
    if (step == kLiteral || step == kDimension) {
      stack.push_back(step == kLiteral ? operand : dimensions.at(operand));
      continue;
    }
    if (stack.size() < 2) throw std::invalid_argument("a size program lacks an operand");
    const int64_t b = stack.back();
    stack.pop_back();
    int64_t& a = stack.back();
    switch (step) {
      case kAdd: a += b; break;
      case kSubtract: a -= b; break;
      case kMultiply: a *= b; break;
      case kMinimum: a = std::min(a, b); break;
      case kFloorDivide:
        if (b == 0) throw std::invalid_argument("a size program divides by zero");
        a = a / b - (a % b != 0 && (a < 0) != (b < 0));
        break;
      default: throw std::invalid_argument("a size program has an unknown step");
    }
  }
  return stack;
}

// The letters of a signature, one for each kernel argument; `Role` in launch.py.
enum Role : char {
  kRead = 'r', kNull = 'n', kOut = 'o', kInOut = 'u', kVariable = 'v', kInteger = 'i', kFloat = 'f'
};

// One kernel with the arguments that never change.
class Launcher {
 public:
  struct Description {
    std::string image, entry, signature;
    std::vector<float> floats;
    int block = 0, shared_memory = 0;
  };

  explicit Launcher(Description description) : kernel(std::move(description)) {}

  // `sizes` opens with the grid's three, then one for each integer argument. `pointers` has one for each tensor.
  void launch(Handle stream, const std::vector<int64_t>& sizes, const std::vector<const void*>& pointers) {
    for (int axis = 0; axis < kGridAxes; ++axis) {
      if (sizes.at(axis) == 0) return;
      if (sizes[axis] < 0 || sizes[axis] > INT32_MAX) throw std::invalid_argument(kernel.entry + ": grid out of range");
    }
    static const void* const null = nullptr;
    std::vector<const void*> arguments;
    arguments.reserve(kernel.signature.size());
    size_t next_size = kGridAxes, next_float = 0, next_pointer = 0;
    for (const char role : kernel.signature) {
      switch (role) {
        case kNull: arguments.push_back(&null); break;
        case kInteger: arguments.push_back(&sizes.at(next_size++)); break;
        case kFloat: arguments.push_back(&kernel.floats.at(next_float++)); break;
        default: arguments.push_back(&pointers.at(next_pointer++));
      }
    }
    const StreamContext scope(stream);
    scope.driver.check(scope.driver.launch(function(scope), sizes[0], sizes[1], sizes[2], kernel.block, 1, 1,
                                           kernel.shared_memory, stream, const_cast<void**>(arguments.data()), nullptr),
                       "launching ", kernel.entry);
  }

  static constexpr int kGridAxes = 3;
  const Description kernel;

 private:
  Handle function(const StreamContext& scope) {
    const std::lock_guard<std::mutex> lock(mutex_);
    Handle& function = functions_[scope.context];
    if (!function) function = Images::get().function(scope, kernel.image, kernel.entry, kernel.shared_memory);
    return function;
  }

  std::mutex mutex_;
  std::map<Handle, Handle> functions_;
};

}  // namespace lsaccel
