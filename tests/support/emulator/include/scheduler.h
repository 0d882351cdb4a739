// What an emulated kernel asks of scheduler.cpp. It includes nothing, to keep kernel builds quick.
#pragma once

#pragma GCC visibility push(default)

struct uint3 { unsigned x, y, z; };
extern uint3 threadIdx, blockIdx, blockDim, gridDim;

namespace emulator {

constexpr int MAX_EXCHANGE_BYTES = 128;

extern unsigned char* shared_memory;

int lane();
void block_barrier();
int block_barrier_count(bool vote);
void warp_barrier();
// A whole warp lets the others run. It is a deadlock if none of them then notes progress.
void wait_for_progress();
void note_progress();
const void* exchange_bytes(const void* mine, int size);
[[noreturn]] void fail(const char* reason);

float half_to_float(unsigned short bits);
unsigned short float_to_half(float value);
unsigned short float_to_bfloat16(float value);

}  // namespace emulator

#pragma GCC visibility pop

namespace emulator {

// Every lane of the warp hands in a value and sees all 32, which stay valid until the next exchange.
// Lanes that have exited read as poison.
template <class V>
const V* warp_exchange(const V& mine) {
  static_assert(sizeof(V) <= MAX_EXCHANGE_BYTES);
  return static_cast<const V*>(exchange_bytes(&mine, sizeof(V)));
}

}  // namespace emulator
