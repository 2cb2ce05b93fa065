// Gives a CPU-only build of torch a device "cuda" whose memory is the host's. It takes CUDA's real dispatch key.
#include <ATen/CPUGeneratorImpl.h>
#include <ATen/EmptyTensor.h>
#include <ATen/core/Tensor.h>
#include <ATen/core/dispatch/Dispatcher.h>
#include <ATen/detail/CUDAHooksInterface.h>
#include <c10/core/CPUAllocator.h>
#include <c10/core/impl/DeviceGuardImplInterface.h>
#include <sys/mman.h>
#include <unistd.h>

#include <map>

using namespace c10;
using at::Generator, at::Tensor;

// Python reads and sets these. With `shapes_only`, tensors have no values, so a model of any size fits.
extern "C" {
long pretend_devices = 1, pretend_shapes_only = 0, pretend_live = 0, pretend_peak = 0, pretend_limit = 0;
void (*pretend_note)(const char* kind, const char* name, long bytes, long operations) = nullptr;
}

struct Launch {
  OperatorHandle op;
  Stack inputs, outputs;
};
static auto& graphs = *new std::vector<std::vector<Launch>>();

static thread_local DeviceIndex current = 0;  // as in CUDA, a new thread starts on device 0
static thread_local int hushed = 0;
static thread_local bool capturing = false;
static const pid_t owner = getpid();
static std::mutex accounts;

static void note(const char* kind, const std::string& name, long bytes = 0, long operations = 0) {
  if (pretend_note && !hushed) pretend_note(kind, name.c_str(), bytes, operations);
}

static void wait_for(const std::string& cause) {
  TORCH_CHECK(!capturing, "CUDA error: operation not permitted when stream is capturing (", cause, ")");
  note("wait", cause);
}

static Device resolved(Device device) {
  TORCH_CHECK(device.index() < pretend_devices, "CUDA error: invalid device ordinal");
  return Device(kCUDA, device.index() < 0 ? current : device.index());
}

// Devices and streams

struct Guard final : impl::DeviceGuardImplInterface {
  DeviceType type() const override { return kCUDA; }
  Device getDevice() const override { return Device(kCUDA, current); }
  Device exchangeDevice(Device d) const override { return Device(kCUDA, std::exchange(current, resolved(d).index())); }
  void setDevice(Device d) const override { current = resolved(d).index(); }
  void uncheckedSetDevice(Device d) const noexcept override { current = d.index() < 0 ? current : d.index(); }
  Stream getStream(Device d) const override { return Stream(Stream::DEFAULT, resolved(d)); }
  Stream getDefaultStream(Device d) const override { return getStream(d); }
  Stream getNewStream(Device d, int) const override { return getStream(d); }
  Stream getStreamFromGlobalPool(Device d, bool) const override { return getStream(d); }
  Stream exchangeStream(Stream stream) const override { return stream; }
  DeviceIndex deviceCount() const noexcept override { return pretend_devices; }
  void record(void**, const Stream&, DeviceIndex, EventFlag) const override {}
  void block(void*, const Stream&) const override {}
  bool queryEvent(void*) const override { return true; }
  bool queryStream(const Stream&) const override { return true; }
  void synchronizeStream(const Stream&) const override { wait_for("stream"); }
  void synchronizeEvent(void*) const override { wait_for("event"); }
  void synchronizeDevice(DeviceIndex) const override { wait_for("device"); }
};
C10_REGISTER_GUARD_IMPL(CUDA, Guard);

// Memory

struct Block {
  void* data;
  size_t size;
  bool is_mapped;
};
constexpr size_t ALIGNMENT = 512;
constexpr int UNWRITTEN = 0xFF;  // NaN, in every floating type

static void* mapped(size_t size) {
  return mmap(nullptr, size, PROT_READ | PROT_WRITE, MAP_PRIVATE | MAP_ANONYMOUS | MAP_NORESERVE, -1, 0);
}

struct DeviceMemory final : Allocator {
  DataPtr allocate(size_t size) override {
    if (!size) return {nullptr, Device(kCUDA, current)};
    size = (size + ALIGNMENT - 1) / ALIGNMENT * ALIGNMENT;
    std::lock_guard lock(accounts);
    TORCH_CHECK_WITH(OutOfMemoryError, pretend_live + size <= pretend_limit, "CUDA out of memory.");
    pretend_peak = std::max(pretend_peak, pretend_live += size);
    void* data = pretend_shapes_only ? mapped(size) : memset(aligned_alloc(ALIGNMENT, size), UNWRITTEN, size);
    return {data, new Block{data, size, bool(pretend_shapes_only)}, release, Device(kCUDA, current)};
  }
  static void release(void* context) {
    std::unique_ptr<Block> block((Block*)context);
    if (block->is_mapped)
      munmap(block->data, block->size);
    else
      free(block->data);
    if (getpid() != owner) return;
    std::lock_guard lock(accounts);
    pretend_live -= block->size;
  }
  void copy_data(void* to, const void* from, size_t size) const override { memcpy(to, from, size); }
} static memory;

struct PinnedMemory final : Allocator {
  static inline auto& blocks = *new std::map<char*, size_t>();
  DataPtr allocate(size_t size) override {
    void* data = mapped(++size);
    madvise(data, size, MADV_DONTFORK);  // as the driver does
    std::lock_guard lock(accounts);
    blocks[(char*)data] = size;
    return {data, data, release, Device(kCPU)};
  }
  static void release(void* data) {
    if (getpid() != owner) abort();  // CUDA would record an event here
    std::lock_guard lock(accounts);
    munmap(data, blocks.extract((char*)data).mapped());
  }
  static bool holds(const void* data) {
    std::lock_guard lock(accounts);
    auto next = blocks.upper_bound((char*)data);
    return next != blocks.begin() && (char*)data < std::prev(next)->first + std::prev(next)->second;
  }
  void copy_data(void* to, const void* from, size_t size) const override { memcpy(to, from, size); }
} static pinned_memory;

static DataPtr allocate_on(Device device, size_t size) {
  auto earlier = std::exchange(current, device.index());
  auto data = memory.allocate(size);
  current = earlier;
  return data;
}

struct Random : at::CPUGeneratorImpl {
  Random(DeviceIndex index) { device_ = resolved(Device(kCUDA, index)); }
};

namespace at {
struct CUDAHooks : CUDAHooksInterface {
  CUDAHooks(CUDAHooksArgs) {}
  void init() const override {}
  bool isBuilt() const override { return true; }
  bool isAvailable() const override { return pretend_devices; }
  bool hasCUDA() const override { return pretend_devices; }
  bool hasPrimaryContext(DeviceIndex) const override { return true; }
  DeviceIndex deviceCount() const override { return pretend_devices; }
  int getNumGPUs() const override { return pretend_devices; }
  DeviceIndex getCurrentDevice() const override { return current; }
  DeviceIndex current_device() const override { return current; }
  bool isPinnedPtr(const void* data) const override { return PinnedMemory::holds(data); }
  Allocator* getPinnedMemoryAllocator() const override { return &pinned_memory; }
  Allocator* getCUDADeviceAllocator() const override { return &memory; }
  Generator getNewGenerator(DeviceIndex index) const override { return make_generator<Random>(index); }
  const Generator& getDefaultGenerator(DeviceIndex) const override {
    static auto only = getNewGenerator(0);
    return only;
  }
};
REGISTER_CUDA_HOOKS(CUDAHooks);
}  // namespace at

// Tensors between the device and the host

static Device host() { return Device(pretend_shapes_only ? kMeta : kCPU); }

static Tensor laid_like(const Tensor& tensor, Storage storage, DispatchKey key) {
  auto made = at::detail::make_tensor<TensorImpl>(std::move(storage), DispatchKeySet(key), tensor.dtype());
  made.unsafeGetTensorImpl()->set_sizes_and_strides(tensor.sizes(), tensor.strides(), tensor.storage_offset());
  return made;
}

// The same memory, as the host's kernels take it.
static Tensor on_host(const Tensor& tensor) {
  const auto& storage = tensor.storage();
  TORCH_CHECK(!tensor.numel() || storage.nbytes(), "CUDA error: an illegal memory access (the storage was freed)");
  DataPtr same(
      pretend_shapes_only ? nullptr : storage.mutable_data(), new Storage(storage),
      [](void* kept) { delete (Storage*)kept; }, host());
  Storage borrowed({}, storage.nbytes(), std::move(same), GetAllocator(host().type()), true);
  return laid_like(tensor, borrowed, pretend_shapes_only ? DispatchKey::Meta : DispatchKey::CPU);
}

static Storage copied(const Tensor& tensor, Device device, bool is_written = true) {
  size_t size = tensor.storage().nbytes();
  Storage storage({}, size, allocate_on(device, size), &memory, true);
  if (size && is_written && !pretend_shapes_only) memcpy(storage.mutable_data(), tensor.storage().data(), size);
  return storage;
}

template <class Change>
static void each_tensor(IValue& value, Change change) {
  if (value.isTensor() && value.toTensor().defined()) value = change(value.toTensor());
  if (!value.isList()) return;
  auto list = value.toList().copy();
  for (size_t place = 0; place < list.size(); place++) {
    IValue item = list.get(place);
    each_tensor(item, change);
    list.set(place, item);
  }
  value = list;
}

// Operators

static bool among(const std::string& name, std::initializer_list<const char*> names) {
  return std::find(names.begin(), names.end(), name) != names.end();
}

static bool indexes(const std::string& name) {
  return among(name, {"aten::index", "aten::index_put_", "aten::_index_put_impl_"});
}

static bool needs_values_on_host(const std::string& name) {
  return among(name,
               {"aten::_local_scalar_dense", "aten::nonzero", "aten::masked_select", "aten::equal", "aten::_unique2",
                "aten::unique_consecutive", "aten::bincount", "aten::_ctc_loss", "aten::_ctc_loss_backward"});
}

// Whether CUDA's kernel takes this argument from the host.
static bool may_be_on_host(const OperatorHandle& op, size_t place, const Tensor& tensor) {
  const auto &name = op.schema().name(), &argument = op.schema().arguments()[place].name();
  if (name == "aten::copy_" || (indexes(name) && argument == "indices")) return true;
  if (name.starts_with("aten::_ctc_loss") && argument == "targets") return true;
  bool takes_scalars = indexes(name) || op.hasTag(at::Tag::pointwise) || name.starts_with("aten::_foreach") ||
                       among(name, {"aten::fill_", "aten::masked_fill_", "aten::index_fill_", "aten::where"});
  return !tensor.dim() &&
         (tensor.unsafeGetTensorImpl()->is_wrapped_number() || (takes_scalars && (place || !op.schema().is_mutable())));
}

static long bytes_of(const Tensor& tensor) { return std::min(tensor.nbytes(), tensor.storage().nbytes()); }

static void note_work(const std::string& name, const std::vector<Tensor>& inputs, const std::vector<Tensor>& outputs) {
  long read = 0, written = 0, largest = 0, operations = 0;
  for (auto& tensor : inputs) read += bytes_of(tensor), largest = std::max(largest, bytes_of(tensor));
  for (auto& tensor : outputs) written += bytes_of(tensor);
  if (name.starts_with("c10d::")) return note("collective", name, largest);
  if (name.starts_with("aten::empty") || outputs.empty() && !name.ends_with("_")) return;
  if (among(name, {"aten::mm", "aten::addmm", "aten::bmm", "aten::baddbmm"}))
    operations = 2 * outputs[0].numel() * inputs.back().size(-2);
  if (name == "aten::convolution") operations = 2 * outputs[0].numel() * inputs[1].numel() / inputs[1].size(0);
  if (among(name, {"aten::index", "aten::index_select", "aten::gather"})) read = written;
  if (among(name, {"aten::copy_", "aten::fill_", "aten::zero_"})) read -= written;
  if (outputs.empty()) written = read;  // a fused optimizer, or another operator on lists
  note("kernel", name, read + written, operations);
}

// torch's meta kernels are slow, and layers repeat themselves, so their results are remembered.
static void find_shapes(const OperatorHandle& op, Stack* stack) {
  static auto& known = *new std::map<std::string, Stack>();
  const auto& schema = op.schema();
  size_t first = stack->size() - schema.arguments().size();
  bool is_in_place = schema.name().starts_with("aten::") && schema.name().ends_with("_");
  if (is_in_place) return stack->resize(first + schema.returns().size());
  if (schema.is_mutable() || schema.name().starts_with("c10d::")) return op.callBoxed(stack);
  std::ostringstream key;
  key << schema.operator_name();
  for (size_t place = first; place < stack->size(); place++) {
    IValue described = (*stack)[place];
    each_tensor(described, [&](const Tensor& tensor) {
      key << tensor.sizes() << tensor.strides() << tensor.dtype();
      return tensor;
    });
    bool has_tensors = described.isTensor() || (described.isList() && !described.isIntList());
    key << ' ' << (has_tensors ? described.isList() ? int64_t(described.toList().size()) : int64_t(0) : described);
  }
  std::unique_lock lock(accounts);
  if (auto found = known.find(key.str()); found != known.end()) {
    stack->resize(first);
    return void(stack->insert(stack->end(), found->second.begin(), found->second.end()));
  }
  lock.unlock();
  op.callBoxed(stack);
  Stack results(stack->begin() + first, stack->end());
  for (auto& result : results)  // none may hold on to an input's memory
    each_tensor(result, [](const Tensor& tensor) {
      return laid_like(tensor, Storage({}, tensor.storage().nbytes(), GetAllocator(kMeta), true), DispatchKey::Meta);
    });
  lock.lock();
  known[key.str()] = results;
}

static void run_on_host(const OperatorHandle& op, Stack* stack) {
  const auto& name = op.schema().name();
  const auto& arguments = op.schema().arguments();
  auto* given = stack->data() + stack->size() - arguments.size();
  bool copies = name == "aten::copy_", crosses = copies && given[0].toTensor().is_cpu() != given[1].toTensor().is_cpu();
  if (crosses && given[0].toTensor().numel() && (given[0].toTensor().is_cpu() || !given[2].toBool()))
    wait_for(given[0].toTensor().is_cpu() ? "copy to the host" : "copy to the device");
  if (needs_values_on_host(name)) wait_for(name);
  // With no values, whatever is read is 1.
  if (pretend_shapes_only && name == "aten::_local_scalar_dense") return void(stack->back() = Scalar(1));
  if (pretend_shapes_only && crosses) {
    if (given[0].toTensor().is_cpu()) given[0].toTensor().fill_(1);
    return stack->resize(stack->size() - 2);
  }

  std::optional<Device> device;
  std::vector<Tensor> inputs, twins, outputs;
  Generator generator, twin_generator;
  for (size_t place = 0; place < arguments.size(); place++) {
    if (given[place].isDevice() && given[place].toDevice().is_cuda()) {
      device = resolved(given[place].toDevice());
      given[place] = host();
    }
    if (given[place].isGenerator()) {
      generator = given[place].toGenerator();
      TORCH_CHECK(generator.device().is_cuda(), "Expected a 'cuda' device type for generator but found 'cpu'");
      (twin_generator = at::detail::createCPUGenerator()).set_state(generator.get_state());
      given[place] = twin_generator;
    }
    each_tensor(given[place], [&](const Tensor& tensor) {
      if (indexes(name) && arguments[place].name() == "indices" && (tensor.is_cpu() || tensor.scalar_type() == kBool))
        wait_for(tensor.is_cpu() ? "index on the host" : "boolean index");
      bool fits =
          tensor.is_cuda() ? copies || !device || *device == tensor.device() : may_be_on_host(op, place, tensor);
      TORCH_CHECK(fits, "Expected all tensors to be on the same device, but ", name, " got ", arguments[place].name(),
                  " on ", tensor.device());
      if (!tensor.is_cuda()) return tensor;
      device = tensor.device();
      inputs.push_back(tensor);
      return twins.emplace_back(on_host(tensor));
    });
  }
  if (pretend_shapes_only)
    find_shapes(op, stack);
  else
    op.callBoxed(stack);

  if (generator.defined()) generator.set_state(twin_generator.get_state());
  for (size_t place = 0; place < inputs.size(); place++) {
    auto &input = inputs[place], &twin = twins[place];
    bool has_moved = !pretend_shapes_only && input.storage().data() != twin.storage().data();
    if (has_moved || input.sizes() != twin.sizes() || input.strides() != twin.strides()) {  // an `out` was resized
      input.unsafeGetTensorImpl()->set_storage_keep_dtype(copied(twin, *device));
      input.unsafeGetTensorImpl()->set_sizes_and_strides(twin.sizes(), twin.strides(), twin.storage_offset());
    }
  }
  for (size_t result = stack->size() - op.schema().returns().size(); result < stack->size(); result++)
    each_tensor((*stack)[result], [&](const Tensor& tensor) {
      for (size_t place = 0; place < twins.size(); place++)
        if (twins[place].is_same(tensor)) return outputs.emplace_back(inputs[place]);
      if (copies) return tensor;
      auto storage = copied(tensor, device.value_or(Device(kCUDA, current)), !name.starts_with("aten::empty"));
      return outputs.emplace_back(laid_like(tensor, storage, DispatchKey::CUDA));
    });
  if (pretend_note && !crosses && !capturing) note_work(name, inputs, outputs);
}

// A captured operator changes nothing yet. One that makes a tensor still runs, as that gives its shape.
static void capture(const OperatorHandle& op, Stack* stack) {
  size_t first = stack->size() - op.schema().arguments().size();
  Launch launch{op, Stack(stack->begin() + first, stack->end())};
  for (auto& input : launch.inputs)
    each_tensor(input, [](const Tensor& tensor) {
      TORCH_CHECK(tensor.is_cuda() || !tensor.dim(), "CUDA error: a captured kernel cannot read the host's memory");
      return tensor;
    });
  if (op.schema().name().ends_with("_"))
    stack->resize(first + op.schema().returns().size());
  else
    run_on_host(op, stack);
  launch.outputs = Stack(stack->begin() + first, stack->end());
  if (!op.schema().name().starts_with("aten::empty")) graphs.back().push_back(std::move(launch));
}

static void launch(const OperatorHandle& op, Stack* stack) {
  TORCH_CHECK(getpid() == owner, "Cannot re-initialize CUDA in forked subprocess (", op.schema().name(), ")");
  (capturing ? capture : run_on_host)(op, stack);
}

static void redescribe(const OperatorHandle& op, Stack* stack) {
  op.redispatchBoxed(DispatchKeySet(DispatchKey::CPU), stack);
}

extern "C" {
void pretend_route(const char* name, const char* overload, int is_view) {
  SetAllocator(kCUDA, &memory);
  auto kernel =
      is_view ? KernelFunction::makeFromBoxedFunction<&redescribe>() : KernelFunction::makeFromBoxedFunction<&launch>();
  new RegistrationHandleRAII(Dispatcher::singleton().registerImpl({name, overload}, DispatchKey::CUDA, kernel,
                                                                  std::nullopt, nullptr, "pretend"));
}

void pretend_resize(StorageImpl* storage, size_t size) {
  auto data = allocate_on(storage->device(), size);
  if (!pretend_shapes_only && size && storage->nbytes())
    memcpy(data.get(), storage->data(), std::min(size, storage->nbytes()));
  storage->set_data_ptr_noswap(std::move(data));
  storage->set_nbytes(size);
}

int pretend_hush(int change) { return hushed += change; }

int pretend_choose(int index) { return current = index < 0 ? current : index; }

int pretend_capture(int begins) {
  if ((capturing = begins)) graphs.emplace_back();
  return graphs.size() - 1;
}

void pretend_replay(int number) {
  AutoGradMode without_gradients(false);
  hushed++;
  for (auto& [op, inputs, outputs] : graphs[number]) {
    Stack stack = inputs;
    run_on_host(op, &stack);
    for (size_t place = 0; place < outputs.size(); place++)
      if (outputs[place].isTensor() && !outputs[place].toTensor().is_same(stack[place].toTensor()))
        on_host(outputs[place].toTensor()).copy_(on_host(stack[place].toTensor()));
  }
  hushed--;
}
}
