// The smallest library: `doctor` builds, loads and runs it as it would any other.
#include <mnnvl/bindings.cuh>

namespace trial {

struct Args {
  int32_t* word;
  int32_t value;
};

__global__ void store(const Args args) { *args.word = args.value; }

const mnnvl::Registered registered[] = {{"store", store}};

}  // namespace trial
