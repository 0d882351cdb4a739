// launcher.h for ctypes. Each function returns null, or the message of the failure.
#include <launcher.h>

extern "C" void add_image(const char* name, const char* cubin, size_t size) {
  lsaccel::Images::get().add(name, std::string(cubin, size));
}

template <class Work> static const char* attempt(Work work) {
  static std::string message;
  try {
    work();
    return nullptr;
  } catch (const std::exception& error) {
    return (message = error.what()).c_str();
  }
}

extern "C" const char* evaluate(const int32_t* program, size_t length, const int32_t* dimensions, size_t count,
                                int64_t* sizes, size_t* size_count) {
  return attempt([&] {
    const auto stack = lsaccel::evaluate(program, length, {dimensions, dimensions + count});
    *size_count = std::copy(stack.begin(), stack.end(), sizes) - sizes;
  });
}

extern "C" const char* launch(const char* image, const char* entry, const char* signature, int block, int shared_memory,
                              void* stream, const float* floats, size_t float_count, const int64_t* sizes,
                              size_t size_count, const void** pointers, size_t pointer_count) {
  return attempt([&] {
    lsaccel::Launcher launcher({image, entry, signature, {floats, floats + float_count}, block, shared_memory});
    launcher.launch(stream, {sizes, sizes + size_count}, std::vector(pointers, pointers + pointer_count));
  });
}

extern "C" const char* copy(void* stream, void* target, const void* source, size_t bytes) {
  return attempt([&] { lsaccel::copy_on_device(stream, target, source, bytes); });
}
