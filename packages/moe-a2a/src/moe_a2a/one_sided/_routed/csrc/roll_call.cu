// Leaves out a late peer instead of failing. One block runs this before each kernel that sends, and
// each pair of ranks decides by itself, in two crossings:
//
//   1. Each says that it is here, and waits a while to hear the other.
//   2. Each says whether it heard in time. They go on only if both did, so neither writes to a rank
//      that has given up on it.
//
// Calls are counted for each pair, and a restart begins a new epoch of counts. So a rank
// may restart alone: old words match nothing, and it gets no rows until it has answered a call.
#include <mnnvl/registry.cuh>
#include "../../csrc/warps.cuh"
#include "args.cuh"

namespace moe_a2a {
namespace {

// A word is kAnswers times the call's number, plus one of these.
enum Answer : uint64_t { kHere = 1, kHeard = 2, kTooLate = 3, kAnswers };

// Whether the pair goes on.
__device__ __forceinline__ bool call(const RollCallArgs& args, int peer) {
  const Step& step = args.step;
  const uint64_t number = ++step.control->roll_calls[peer];
  const auto say = [&](Answer answer) {
    uint64_t* word = &step.peers.at<Control>(peer, 0)->calls[step.rank];
    ptx::st_relaxed_sys(word, number * kAnswers + answer);
  };
  uint64_t said;
  const auto has_said = [&](Answer least) {  // It may have begun the next call.
    said = ptx::ld_relaxed_sys(&step.control->calls[peer]) - number * kAnswers;
    return said >= least && said < 2 * kAnswers;
  };
  const Awaited awaited = {peer, kRollCall, step.control->finished_rounds[peer] + 1};
  const auto wait = [&](auto ready) {
    return step.watchdog.timed_wait(awaited, ready, true, count_for(args.waited_ns, peer));
  };

  say(kHere);
  const uint64_t started = ptx::global_timer_ns();
  bool is_here = false;
  wait([&] {
    if ((is_here = has_said(kHere))) return true;
    return static_cast<int64_t>(ptx::global_timer_ns() - started) > args.patience_ns;
  });
  say(is_here ? kHeard : kTooLate);
  return is_here && wait([&] { return has_said(kHeard); }) && said % kAnswers != kTooLate;
}

// Thread i speaks to peer i.
__global__ void __launch_bounds__(kMaxRanks) roll_call(const __grid_constant__ RollCallArgs args) {
  enter_grid(args);
  const Step& step = args.step;
  const int peer = threadIdx.x;
  uint32_t& active = step.control->active[peer / kWarpSize];
  const bool is_called = active >> lane() & 1 && peer != step.rank && !step.watchdog.has_tripped();
  const uint32_t missing = __ballot_sync(kWholeWarp, is_called && !call(args, peer));
  if (lane() == 0) active &= ~missing;
  if (missing >> lane() & 1) {
    step.watchdog.report_left_out({peer, kRollCall, step.control->finished_rounds[peer] + 1});
  }
}

const Registered registered = {"roll_call", roll_call};

}  // namespace
}  // namespace moe_a2a
