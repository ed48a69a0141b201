// Lets a CPU build of torch label host memory as cuda:N. pretend_cuda.py loads it.
#include <ATen/detail/CUDAHooksInterface.h>
#include <c10/core/TensorImpl.h>
#include <c10/core/impl/DeviceGuardImplInterface.h>

using namespace c10;

static thread_local StreamId current_stream = 0;
static thread_local DeviceIndex current_device = 0;
static int waits = 0;  // how often autograd has made one stream wait for another

// Autograd selects devices and streams through this.
struct Guard final : impl::DeviceGuardImplInterface {
  DeviceType type() const override { return kCUDA; }
  DeviceIndex deviceCount() const noexcept override { return 2; }

  Device getDevice() const override { return Device(kCUDA, current_device); }
  void setDevice(Device device) const override { uncheckedSetDevice(device); }
  void uncheckedSetDevice(Device device) const noexcept override {
    if (device.has_index()) current_device = device.index();
  }
  Device exchangeDevice(Device device) const override {
    Device before = getDevice();
    setDevice(device);
    return before;
  }

  Stream getDefaultStream(Device device) const override { return Stream(Stream::DEFAULT, device); }
  Stream getStream(Device device) const noexcept override {
    return Stream(Stream::UNSAFE, device.has_index() ? device : getDevice(), current_stream);
  }
  Stream exchangeStream(Stream stream) const noexcept override {
    Stream before = getStream(stream.device());
    current_stream = stream.id();
    return before;
  }

  void record(void**, const Stream&, const DeviceIndex, const EventFlag) const override {}
  void block(void*, const Stream&) const override { waits++; }
};
C10_REGISTER_GUARD_IMPL(CUDA, Guard);

namespace at {
struct CUDAHooks : CUDAHooksInterface {
  CUDAHooks(CUDAHooksArgs) {}
  bool isBuilt() const override { return true; }
  void init() const override {}
  bool hasPrimaryContext(DeviceIndex) const override { return true; }
};
REGISTER_CUDA_HOOKS(CUDAHooks);
}  // namespace at

// A storage with a device's label keeps the host's storage of the same bytes alive, as its context.
static Storage labelled(Storage host, int index) {
  auto release = [](void* context) { delete static_cast<Storage*>(context); };
  DataPtr data(host.mutable_data(), new Storage(host), release, Device(kCUDA, index));
  return Storage(Storage::use_byte_size_t(), host.nbytes(), std::move(data), nullptr, false);
}

static Storage unlabelled(Storage on_device) { return *static_cast<Storage*>(on_device.data_ptr().get_context()); }

extern "C" {
int get_device() { return current_device; }
void set_device(int index) { current_device = index; }
int get_stream() { return current_stream; }
void set_stream(int number) { current_stream = number; }
int get_waits() { return waits; }

// Makes `alias` share the values of `source`: on the host if index < 0, else on cuda:index.
// A view passes the tensor that it views as `owner`, so that the two have one storage.
void become(TensorImpl* alias, TensorImpl* source, int index, TensorImpl* owner) {
  Storage storage = source->storage();
  if (index < 0) {
    storage = unlabelled(storage);
  } else {
    storage = owner ? owner->storage() : labelled(storage, index);
  }
  alias->set_allow_tensor_metadata_change(true);
  alias->set_storage_keep_dtype(storage);
  alias->_change_backend_component_keys(storage.device());
  alias->set_sizes_and_strides(source->sizes(), source->strides(), source->storage_offset());
}
}
