// Wraps the entry point KERNEL_ENTRY of the unchanged source KERNEL_FILE for scheduler.cpp.
#include <cuda_builtins.h>

#include KERNEL_FILE

extern "C" char __bss_start[] __attribute__((visibility("hidden"))), _end[] __attribute__((visibility("hidden")));

struct TensorMap;

namespace emulator {

// One letter a parameter, for launch.py to check the arguments against.
template <class Type_> constexpr char kind_ = sizeof(Type_) == 8 && Type_(0.5) == 0 ? 'i' : '?';
template <> constexpr char kind_<float> = 'f';
template <> constexpr char kind_<TensorMap> = 'm';
template <class Type_> constexpr char kind_<Type_*> = 'p';

template <class Type_>
Type_ from_word(const unsigned long* word) {
  Type_ value;
  memcpy(&value, word, sizeof(value));
  return value;
}

template <class... Types_>
const char* signature(void (*)(Types_...)) {
  static constexpr char kinds[] = {kind_<Types_>..., 0};
  return kinds;
}

template <int... Indices_> struct Sequence_ {};

template <class... Types_, int... Indices_>
void call(void (*entry)(Types_...), const unsigned long* words, Sequence_<Indices_...>) {
  entry(from_word<Types_>(words + Indices_)...);
}

template <class... Types_>
void call(void (*entry)(Types_...), const unsigned long* words) {
  call(entry, words, Sequence_<__integer_pack(int(sizeof...(Types_)))...>());
}

}  // namespace emulator

#pragma GCC visibility push(default)
extern "C" const char* emulator_signature() { return emulator::signature(KERNEL_ENTRY); }
extern "C" void emulator_run(const unsigned long* words) { emulator::call(KERNEL_ENTRY, words); }

// `__shared__` variables are this library's only uninitialised statics.
extern "C" void emulator_poison() { memset(__bss_start, 0xff, size_t(_end) - size_t(__bss_start)); }
#pragma GCC visibility pop
