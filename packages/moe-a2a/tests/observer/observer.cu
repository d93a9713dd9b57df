// A CPU stands for a remote peer: it watches memory that a GPU writes across PCIe.
#include <atomic>
#include <chrono>
#include <cstdint>

// Waits until each flag is set, and at once counts the words that do not yet hold `expected`. It
// looks at one in each 64 bytes, the last first. Negative if the flags never came.
extern "C" __attribute__((visibility("default"))) int64_t
count_stale_words(const volatile uint64_t* flags, int64_t flag_count, int64_t flag_stride,
                  const volatile int32_t* words, int64_t word_count, int32_t expected) {
  const auto deadline = std::chrono::steady_clock::now() + std::chrono::seconds(5);
  for (int64_t flag = 0, polls = 0; flag < flag_count; flag += flags[flag * flag_stride] != 0) {
    if (++polls % 4096 == 0 && std::chrono::steady_clock::now() > deadline) return -1;
  }
  std::atomic_thread_fence(std::memory_order_acquire);
  int64_t stale = 0;
  for (int64_t word = word_count - 1; word >= 0; word -= 16) stale += words[word] != expected;
  return stale;
}
