// What torch's C++ core asks of a CUDA build before it lets a tensor say "cuda": that the backend exists, a guard that
// switches devices and streams, an allocator, and the operators that make tensors and views. Python does the rest.
#include <ATen/EmptyTensor.h>
#include <ATen/core/Tensor.h>
#include <ATen/detail/CUDAHooksInterface.h>
#include <ATen/ops/_reshape_alias_native.h>
#include <ATen/ops/as_strided_native.h>
#include <ATen/ops/unfold_native.h>
#include <ATen/ops/view_as_complex_native.h>
#include <ATen/ops/view_as_real_native.h>
#include <ATen/ops/view_native.h>
#include <c10/core/DeviceGuard.h>
#include <c10/core/impl/FakeGuardImpl.h>
#include <torch/library.h>

// If set, memory has an address and no bytes behind it.
extern "C" {
bool hollow = false;
}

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

struct Memory final : Allocator {
  static constexpr size_t alignment = 512;
  std::atomic<uintptr_t> next_address = uintptr_t{1} << 60;

  DataPtr allocate(size_t bytes) override {
    const Device device(kCUDA, Guard::getDeviceIndex());
    bytes = (bytes / alignment + 1) * alignment;
    if (hollow) return {reinterpret_cast<void*>(next_address.fetch_add(bytes)), device};
    void* data = std::aligned_alloc(alignment, bytes);
    return {data, data, std::free, device};
  }

  void copy_data(void* target, const void* source, size_t bytes) const override {
    if (!hollow) default_copy_data(target, source, bytes);
  }
} memory;
REGISTER_ALLOCATOR(kCUDA, &memory);

template <class T>
using Option = std::optional<T>;
constexpr DispatchKeySet keys(DispatchKey::CUDA);

static Tensor allocate(IntArrayRef size, Option<ScalarType> dtype, Option<Layout>, Option<Device> device, Option<bool>,
                       Option<MemoryFormat> format) {
  const c10::DeviceGuard guard(*device);
  return detail::empty_generic(size, &memory, keys, c10::dtype_or_default(dtype), format);
}

static Tensor allocate_strided(IntArrayRef size, IntArrayRef stride, Option<ScalarType> dtype, Option<Layout>,
                               Option<Device> device, Option<bool>) {
  const c10::DeviceGuard guard(*device);
  return detail::empty_strided_generic(size, stride, &memory, keys, c10::dtype_or_default(dtype));
}

// An empty stride means a contiguous tensor.
static Tensor& set(Tensor& self, Storage source, int64_t offset, IntArrayRef size, IntArrayRef stride) {
  auto* tensor = self.unsafeGetTensorImpl();
  tensor->set_storage_keep_dtype(std::move(source));
  tensor->set_storage_offset(offset);
  stride.empty() ? tensor->set_sizes_contiguous(size) : tensor->set_sizes_and_strides(size, stride);
  return self;
}

TORCH_LIBRARY_IMPL(aten, CUDA, operators) {
  operators.impl("empty.memory_format", allocate);
  operators.impl("empty_strided", allocate_strided);
  operators.impl("set_.source_Storage_storage_offset", set);
  operators.impl("set_.source_Storage", [](Tensor& self, Storage source) -> Tensor& {
    return set(self, source, 0, {static_cast<int64_t>(source.nbytes() / self.itemsize())}, {});
  });
  operators.impl("set_.source_Tensor", [](Tensor& self, const Tensor& source) -> Tensor& {
    return set(self, source.storage(), source.storage_offset(), source.sizes(), source.strides());
  });
  operators.impl("as_strided", native::as_strided_tensorimpl);
  operators.impl("view", native::view);
  operators.impl("_reshape_alias", native::_reshape_alias);
  operators.impl("unfold", native::unfold);
  operators.impl("view_as_real", native::view_as_real);
  operators.impl("view_as_complex", native::view_as_complex);
}

}  // namespace at
