// Runs a grid on one CPU thread, each CUDA thread a fiber. A warp runs ahead alone until it reaches a
// block barrier, and a lane until it reaches a warp barrier, so that a missing barrier shows.
#include <math.h>
#include <scheduler.h>
#include <setjmp.h>
#include <signal.h>
#include <stdint.h>
#include <stdio.h>
#include <string.h>
#include <ucontext.h>

uint3 threadIdx, blockIdx, blockDim, gridDim;
unsigned char* emulator::shared_memory;

// Mirrored by `_Launch` in launch.py.
struct Launch {
  void (*run)(const uint64_t* words);
  void (*poison_static_shared)();
  const uint64_t* words;
  unsigned char* shared_memory;
  int64_t shared_bytes;
  uint3 grid;
  unsigned threads;
  int reverse;
  void* fault_address;
  char error[256];
};

namespace {

constexpr int WARP = 32, MAX_THREADS = 1024, POISON = 0xff;
constexpr size_t STACK_BYTES = 128 * 1024 + 320;  // the odd size spreads stack tops over cache sets

#if defined(__x86_64__)
using Context = void*;
extern "C" void switch_context(Context* from, Context* to);
asm(R"(
  .pushsection .text
switch_context:
  push %rbp; push %rbx; push %r12; push %r13; push %r14; push %r15
  mov %rsp, (%rdi)
  mov (%rsi), %rsp
  pop %r15; pop %r14; pop %r13; pop %r12; pop %rbx; pop %rbp
  pop %rax
  jmp *%rax
  .popsection
)");

void make_context(Context* context, char* stack, void (*start)()) {
  void** top = reinterpret_cast<void**>(stack + STACK_BYTES);
  top[-2] = reinterpret_cast<void*>(start);
  *context = top - 8;  // six saved registers, then `start`, then the slot of its return address
}
#else
using Context = ucontext_t;
void switch_context(Context* from, Context* to) { swapcontext(from, to); }

void make_context(Context* context, char* stack, void (*start)()) {
  getcontext(context);
  context->uc_stack = {stack, 0, STACK_BYTES};
  makecontext(context, start, 0);
}
#endif

enum State { READY, AT_WARP_BARRIER, AT_BLOCK_BARRIER, WAITING, EXITED };

struct Fiber {
  Context context;
  State state;
  unsigned exchanges;
};

// Two boards in turn: a lane that runs ahead to the next exchange must not overwrite this one.
struct Board {
  alignas(16) unsigned char bytes[WARP * emulator::MAX_EXCHANGE_BYTES];
  unsigned exchange;
  int size;
};

alignas(64) char stacks[MAX_THREADS][STACK_BYTES];
char signal_stack[64 * 1024];
Fiber fibers[MAX_THREADS];
Board boards[MAX_THREADS / WARP][2];
Context scheduler;
Launch* launch;
sigjmp_buf escape;
int votes, counted_votes;
bool progressed;

void suspend(State state) {
  Fiber& fiber = fibers[threadIdx.x];
  fiber.state = state;
  switch_context(&fiber.context, &scheduler);
}

void start_fiber() {
  launch->run(launch->words);
  suspend(EXITED);
}

uint64_t in_order(uint64_t i, uint64_t count) { return launch->reverse ? count - 1 - i : i; }

// Returns where the warp stopped: at a block barrier, waiting for other warps, or at the kernel's end.
State run_warp(unsigned first, unsigned lanes) {
  for (;;) {
    bool at_warp_barrier = false, at_block_barrier = false, waiting = false;
    for (unsigned i = 0; i < lanes; ++i) {
      threadIdx.x = first + in_order(i, lanes);
      Fiber& fiber = fibers[threadIdx.x];
      if (fiber.state == EXITED) continue;
      switch_context(&scheduler, &fiber.context);
      at_warp_barrier |= fiber.state == AT_WARP_BARRIER;
      at_block_barrier |= fiber.state == AT_BLOCK_BARRIER;
      waiting |= fiber.state == WAITING;
    }
    if (at_warp_barrier + at_block_barrier + waiting > 1) {
      emulator::fail("deadlock: a warp is split between __syncthreads and a warp-wide operation");
    }
    if (!at_warp_barrier) return at_block_barrier ? AT_BLOCK_BARRIER : waiting ? WAITING : EXITED;
  }
}

void run_block() {
  const unsigned threads = launch->threads, warps = (threads + WARP - 1) / WARP;
  memset(launch->shared_memory, POISON, launch->shared_bytes);
  launch->poison_static_shared();
  for (unsigned i = 0; i < threads; ++i) {
    fibers[i].state = READY, fibers[i].exchanges = 0;
    make_context(&fibers[i].context, stacks[i], start_fiber);
  }
  for (unsigned i = 0; i < warps; ++i) boards[i][0].exchange = boards[i][1].exchange = 0;
  State states[MAX_THREADS / WARP];
  for (bool at_barrier = true; at_barrier;) {
    at_barrier = false, counted_votes = votes, votes = 0;
    for (unsigned i = 0; i < warps; ++i) states[i] = READY;
    for (bool waiting = true; waiting;) {
      waiting = progressed = false;
      for (unsigned i = 0; i < warps; ++i) {
        if (states[i] != READY && states[i] != WAITING) continue;
        const unsigned first = in_order(i, warps) * WARP;
        states[i] = run_warp(first, threads - first < WARP ? threads - first : WARP);
        waiting |= states[i] == WAITING, at_barrier |= states[i] == AT_BLOCK_BARRIER;
      }
      if (waiting && !progressed) emulator::fail("deadlock: warps wait for arrivals that never come");
    }
  }
}

void on_signal(int number, siginfo_t* info, void*) {
  if (number == SIGFPE) emulator::fail("integer division by zero");
  if (number == SIGILL || number == SIGTRAP) emulator::fail("misaligned access, array index out of bounds or trap");
  launch->fault_address = info->si_addr;
  emulator::fail("illegal memory access");
}

template <class To, class From>
To bit_cast(From from) {
  To to;
  memcpy(&to, &from, sizeof(to));
  return to;
}

}  // namespace

namespace emulator {

int lane() { return threadIdx.x % WARP; }
void block_barrier() { suspend(AT_BLOCK_BARRIER); }
void warp_barrier() { suspend(AT_WARP_BARRIER); }
void wait_for_progress() { suspend(WAITING); }
void note_progress() { progressed = true; }

int block_barrier_count(bool vote) {
  votes += vote;
  block_barrier();
  return counted_votes;
}

const void* exchange_bytes(const void* mine, int size) {
  const unsigned exchange = ++fibers[threadIdx.x].exchanges;
  Board& board = boards[threadIdx.x / WARP][exchange % 2];
  if (board.exchange != exchange) {
    board.exchange = exchange, board.size = size;
    memset(board.bytes, POISON, WARP * size);
  }
  if (board.size != size) fail("the lanes of a warp are in different warp-wide operations");
  memcpy(board.bytes + lane() * size, mine, size);
  warp_barrier();
  return board.bytes;
}

void fail(const char* reason) {
  snprintf(launch->error, sizeof(launch->error), "%s (block %u,%u,%u, thread %u)", reason, blockIdx.x, blockIdx.y,
           blockIdx.z, threadIdx.x);
  siglongjmp(escape, 1);
}

float half_to_float(unsigned short bits) {
  const uint32_t sign = uint32_t(bits & 0x8000) << 16, shifted = uint32_t(bits & 0x7fff) << 13;
  if ((bits & 0x7c00) == 0x7c00) return bit_cast<float>(sign | 0x7f800000 | shifted);
  if ((bits & 0x7c00) == 0) return (sign ? -0x1p-24f : 0x1p-24f) * (bits & 0x3ff);
  return bit_cast<float>(sign | (shifted + (112u << 23)));
}

unsigned short float_to_half(float value) {
  if (isnan(value)) return 0x7fff;
  const uint32_t sign = bit_cast<uint32_t>(value) >> 16 & 0x8000;
  const float size = fabsf(value);
  if (size >= 65520.f) return sign | 0x7c00;
  if (size < 0x1p-14f) return sign | lrintf(size * 0x1p24f);
  const uint32_t rebased = bit_cast<uint32_t>(size) - (112u << 23);
  return sign | (rebased + 0xfff + (rebased >> 13 & 1)) >> 13;
}

unsigned short float_to_bfloat16(float value) {
  const uint32_t bits = bit_cast<uint32_t>(value);
  return isnan(value) ? 0x7fff : (bits + 0x7fff + (bits >> 16 & 1)) >> 16;
}

}  // namespace emulator

// Faults are caught, so that a bad kernel fails one test rather than the whole process.
extern "C" void run_grid(Launch* request) {
  constexpr int SIGNALS[] = {SIGSEGV, SIGBUS, SIGILL, SIGTRAP, SIGFPE}, COUNT = sizeof(SIGNALS) / sizeof(int);
  struct sigaction action = {}, old_actions[COUNT];
  action.sa_sigaction = on_signal, action.sa_flags = SA_SIGINFO | SA_ONSTACK;
  stack_t stack = {signal_stack, 0, sizeof(signal_stack)}, old_stack;
  sigaltstack(&stack, &old_stack);
  for (int i = 0; i < COUNT; ++i) sigaction(SIGNALS[i], &action, &old_actions[i]);

  launch = request, votes = 0;
  emulator::shared_memory = launch->shared_memory;
  gridDim = launch->grid, blockDim = {launch->threads, 1, 1};
  if (sigsetjmp(escape, 1) == 0) {
    const uint64_t blocks = uint64_t(gridDim.x) * gridDim.y * gridDim.z;
    for (uint64_t i = 0; i < blocks; ++i) {
      const uint64_t block = in_order(i, blocks), row = block / gridDim.x;
      blockIdx = {unsigned(block % gridDim.x), unsigned(row % gridDim.y), unsigned(row / gridDim.y)};
      run_block();
    }
  }

  for (int i = 0; i < COUNT; ++i) sigaction(SIGNALS[i], &old_actions[i], nullptr);
  sigaltstack(&old_stack, nullptr);
}
