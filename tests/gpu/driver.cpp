// What torch's C++ core asks of a CUDA build before it lets a tensor say "cuda": that the backend exists, and a guard
// that switches devices and streams. The guard is the one from torch's own tests.
#include <ATen/detail/CUDAHooksInterface.h>
#include <c10/core/impl/FakeGuardImpl.h>

namespace at {

using Guard = c10::impl::FakeGuardImpl<c10::kCUDA>;
C10_REGISTER_GUARD_IMPL(CUDA, Guard);

// torch looks the backend up under this name.
class CUDAHooks final : public CUDAHooksInterface {
 public:
  explicit CUDAHooks(CUDAHooksArgs) {}

  bool isBuilt() const override { return true; }
  bool hasCUDA() const override { return isBuilt(); }
  bool isAvailable() const override { return isBuilt(); }
  void init() const override {}

  DeviceIndex deviceCount() const override { return Guard().deviceCount(); }
  DeviceIndex getCurrentDevice() const override { return Guard::getDeviceIndex(); }
  bool hasPrimaryContext(DeviceIndex index) const override { return index < deviceCount(); }
};
REGISTER_CUDA_HOOKS(CUDAHooks);

}  // namespace at
