// The two ends of an exchange over the network. `pack` writes a message for each receiver, NCCL or
// gloo carries them, and `unpack` or `add` checks the headers of those that came and reads them.
//
// No kernel here waits: NCCL's does, for ever. So `pack` notes in pinned memory that an exchange
// has begun, and the reader that it has ended. If that takes too long, a host thread marks the rail
// as aborted and only then aborts NCCL, so a reader never takes half a message for a whole one.
//
// A rank that has failed goes on sending, with a header that says so. A failed exchange gives bytes
// of 0xff, which are NaN in every format of rows and -1 as ids. Buffers belong to one exchange, and
// the stream orders all accesses to them.
#include <mnnvl/bindings.cuh>
#include <mnnvl/formats.cuh>
#include <mnnvl/watchdog.cuh>

namespace mnnvl::rail {

constexpr int kThreads = 256;  // Also the most messages of an exchange.
constexpr int kMaxParts = 8;
constexpr int kVectorBytes = sizeof(uint4);
constexpr Fault kMisuse = Fault{6};

enum State : uint64_t { kOpen, kAborted, kReplaced };

struct Status {
  uint64_t in_flight;  // round << 1 | phase, or 0.
  uint64_t state;
};

struct Header {
  uint64_t round;
  uint64_t label;
  uint64_t shape;
  uint64_t has_failed;
};

// Message m has `sent` bytes at `offset`, which stand for the `bytes` at `data + m * stride`.
// Whichever are more are cut, and the others are filled with 0xff.
struct Part {
  char* data;
  int64_t stride;
  int64_t bytes;
  int64_t offset;
  int64_t sent;
};

struct Args {
  Watchdog watchdog;
  uint32_t* domain_tripped;
  uint32_t* round;
  uint32_t* began_ns;  // Null if the host counts the waits.
  Status* status;      // Pinned host memory.
  const uint32_t* device_label;
  char* outgoing;
  const char* incoming;
  int64_t message_bytes;
  uint64_t label;
  uint32_t shape;
  int32_t phase;
  int32_t rank;
  int32_t tokens;
  int32_t messages;
  int32_t runs;  // Of `unpack`: those after the messages are filled with 0xff.
  int32_t part_count;
  Part parts[kMaxParts];
  int16_t peers[kThreads];  // Whom each message is for, or from.
};

__device__ __forceinline__ uint4 nothing() { return {~0u, ~0u, ~0u, ~0u}; }

__device__ __forceinline__ bool is_aligned(const char* address) {
  return reinterpret_cast<uintptr_t>(address) % kVectorBytes == 0;
}

// Vector `index` of `bytes` bytes at any address, and 0xff beyond them.
__device__ __forceinline__ uint4 load(const char* data, int64_t bytes, int64_t index) {
  const char* source = data + index * kVectorBytes;
  const int64_t left = bytes - index * kVectorBytes;
  if (left <= 0) return nothing();
  if (left >= kVectorBytes && is_aligned(source)) return *reinterpret_cast<const uint4*>(source);
  uint32_t words[4] = {};
#pragma unroll
  for (int i = 0; i < kVectorBytes; ++i) {
    words[i / 4] |= (i < left ? uint32_t{static_cast<uint8_t>(source[i])} : 0xffu) << i % 4 * 8;
  }
  return {words[0], words[1], words[2], words[3]};
}

__device__ __forceinline__ void store(char* data, int64_t bytes, int64_t index, uint4 vector) {
  char* target = data + index * kVectorBytes;
  const int64_t left = bytes - index * kVectorBytes;
  if (left >= kVectorBytes && is_aligned(target)) {
    *reinterpret_cast<uint4*>(target) = vector;
    return;
  }
  const uint32_t words[] = {vector.x, vector.y, vector.z, vector.w};
#pragma unroll
  for (int i = 0; i < kVectorBytes; ++i) {
    if (i < left) target[i] = static_cast<char>(words[i / 4] >> i % 4 * 8);
  }
}

template <class Visit>
__device__ __forceinline__ void for_each_vector(int64_t bytes, Visit visit) {
  const int64_t step = int64_t{gridDim.x} * kThreads;
  int64_t index = blockIdx.x * kThreads + threadIdx.x;
  for (; index * kVectorBytes < bytes; index += step) visit(index);
}

__device__ __forceinline__ uint4 arrived(const Args& args, const Part& part, int message,
                                         int64_t index) {
  return load(args.incoming + message * args.message_bytes + part.offset, part.sent, index);
}

__device__ __forceinline__ void write_headers(const Args& args) {
  const uint32_t round = max(*args.round + 1, 1u);
  *args.round = round;
  if (args.began_ns != nullptr) *args.began_ns = ptx::global_timer_low_ns();
  ptx::st_relaxed_sys(&args.status->in_flight, uint64_t{round} << 1 | args.phase);
  const uint32_t device_label = args.device_label == nullptr ? 0 : *args.device_label;
  const bool has_failed = args.watchdog.has_tripped() || *args.domain_tripped != 0;
  const Header header = {round, args.label, uint64_t{args.shape} << 32 | device_label, has_failed};
  for (int message = 0; message < args.messages; ++message) {
    *reinterpret_cast<Header*>(args.outgoing + message * args.message_bytes) = header;
    args.watchdog.tally->count_rows(args.peers[message], args.tokens);
    args.watchdog.tally->count_bytes(args.peers[message], args.message_bytes);
  }
  args.watchdog.tally->count_step(args.phase, args.tokens);
}

// Whether all messages are whole and belong to this exchange. The first block records why not.
__device__ __forceinline__ bool headers_agree(const Args& args) {
  const Header own = *reinterpret_cast<const Header*>(args.outgoing);
  const bool records = blockIdx.x == 0 && !own.has_failed;
  uint64_t state = kOpen;
  if (threadIdx.x == 0) {
    state = ptx::ld_relaxed_sys(&args.status->state);
    if (blockIdx.x == 0) ptx::st_relaxed_sys(&args.status->in_flight, uint64_t{0});
    if (records && state == kReplaced) args.watchdog.trip(kMisuse, {-1, args.phase, own.round});
  }
  if (__syncthreads_or(state != kOpen) || own.has_failed) return false;
  bool is_bad = false;
  if (threadIdx.x < args.messages) {
    const Header theirs =
        *reinterpret_cast<const Header*>(args.incoming + threadIdx.x * args.message_bytes);
    const bool differs =
        theirs.round != own.round || theirs.label != own.label || theirs.shape != own.shape;
    is_bad = differs || theirs.has_failed;
    if (is_bad && records) {
      args.watchdog.trip(differs ? Fault::kMismatch : Fault::kTimeout,
                         {args.peers[threadIdx.x], args.phase, own.round});
    }
  }
  return !__syncthreads_or(is_bad);
}

// NCCL does not say whom it has waited for, so every sender is charged. The host counts what lies
// beyond warn_ns.
__device__ __forceinline__ void count_wait(const Args& args) {
  if (args.began_ns == nullptr || blockIdx.x != 0 || threadIdx.x >= args.messages) return;
  const uint64_t waited_ns = ptx::global_timer_low_ns() - *args.began_ns;
  const int peer = args.peers[threadIdx.x];
  if (peer == args.rank) return;
  Tally::add(&args.watchdog.tally->waited_ns[peer], min(waited_ns, args.watchdog.warn_ns));
}

// A failed exchange stops the domain's kernels too, so that its other ranks learn of it.
__device__ __forceinline__ bool check_headers(const Args& args) {
  count_wait(args);
  const bool is_sound = headers_agree(args);
  if (!is_sound && blockIdx.x == 0 && threadIdx.x == 0) *args.domain_tripped = 1;
  return is_sound;
}

__global__ void __launch_bounds__(kThreads) pack(const __grid_constant__ Args args) {
  if (blockIdx.x == 0 && threadIdx.x == 0) write_headers(args);
  for (int which = 0; which < args.part_count; ++which) {
    const Part& part = args.parts[which];
    for_each_vector(part.sent, [&](int64_t index) {
      for (int message = 0; message < args.messages; ++message) {
        char* start = args.outgoing + message * args.message_bytes + part.offset;
        reinterpret_cast<uint4*>(start)[index] =
            load(part.data + message * part.stride, part.bytes, index);
      }
    });
  }
}

__global__ void __launch_bounds__(kThreads) unpack(const __grid_constant__ Args args) {
  const int usable = check_headers(args) ? args.messages : 0;
  for (int which = 0; which < args.part_count; ++which) {
    const Part& part = args.parts[which];
    for_each_vector(part.bytes, [&](int64_t index) {
      for (int run = 0; run < args.runs; ++run) {
        const uint4 vector = run < usable ? arrived(args, part, run, index) : nothing();
        store(part.data + run * part.stride, part.bytes, index, vector);
      }
    });
  }
}

// The messages' one part, summed in FP32 and in their order.
template <class T>
__global__ void __launch_bounds__(kThreads) add(const __grid_constant__ Args args) {
  const bool is_sound = check_headers(args);
  const Part& part = args.parts[0];
  for_each_vector(part.bytes, [&](int64_t index) {
    float sums[formats::kVectorValues<T>] = {};
    for (int message = 0; message < args.messages; ++message) {
      float values[formats::kVectorValues<T>];
      formats::unpack<T>(arrived(args, part, message, index), values);
#pragma unroll
      for (int i = 0; i < formats::kVectorValues<T>; ++i) sums[i] += values[i];
    }
    store(part.data, part.bytes, index, is_sound ? formats::pack<T>(sums) : nothing());
  });
}

const Registered registered[] = {{"pack", pack},
                                 {"unpack", unpack},
                                 {"add_bfloat16", add<__nv_bfloat16>},
                                 {"add_float16", add<__half>},
                                 {"add_float32", add<float>}};

}  // namespace mnnvl::rail
