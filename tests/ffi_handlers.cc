// Handlers of XLA's typed FFI, for the tests. tests/conftest.py compiles them against jaxlib's headers.
#include <atomic>
#include <cstring>
#include <memory>

#include "xla/ffi/api/ffi.h"

namespace ffi = xla::ffi;
using F32 = ffi::Buffer<ffi::F32>;
using F32Out = ffi::ResultBuffer<ffi::F32>;
using S64Out = ffi::ResultBuffer<ffi::S64>;

// Each attribute of each kind adds to the result. It fails on a negative first element.
ffi::Error Affine(F32 x, F32Out y, float scale, std::string_view name, ffi::Span<const int32_t> shifts,
                  ffi::Dictionary inner) {
  if (x.typed_data()[0] < 0) return ffi::Error::InvalidArgument("negative input to " + std::string(name));
  float shift = name.size() + (*inner.get<bool>("on") ? *inner.get<int64_t>("count") : 0);
  for (size_t i = 0; i < x.element_count(); i++) {
    y->typed_data()[i] = scale * x.typed_data()[i] + shift + shifts[i % shifts.size()];
  }
  return ffi::Error::Success();
}
XLA_FFI_DEFINE_HANDLER_SYMBOL(affine, Affine,
                              ffi::Ffi::Bind().Arg<F32>().Ret<F32>().Attr<float>("scale")
                                  .Attr<std::string_view>("name").Attr<ffi::Span<const int32_t>>("shifts")
                                  .Attr<ffi::Dictionary>("inner"));

// It copies bytes, between tokens, and tells the addresses that it was given, the device and the run.
ffi::Error Probe(ffi::Token, ffi::AnyBuffer x, ffi::Result<ffi::AnyBuffer> y, ffi::Result<ffi::Token>, S64Out facts,
                 int32_t device, ffi::RunId run) {
  std::memmove(y->untyped_data(), x.untyped_data(), x.element_count() * (x.element_type() == ffi::F32 ? 4 : 1));
  int64_t found[] = {(int64_t)x.untyped_data(), (int64_t)y->untyped_data(), x.dimensions()[0], device, run.run_id};
  std::memcpy(facts->typed_data(), found, sizeof found);
  return ffi::Error::Success();
}
XLA_FFI_DEFINE_HANDLER_SYMBOL(probe, Probe,
                              ffi::Ffi::Bind().Arg<ffi::Token>().Arg<ffi::AnyBuffer>().Ret<ffi::AnyBuffer>()
                                  .Ret<ffi::Token>().Ret<ffi::Buffer<ffi::S64>>().Ctx<ffi::DeviceOrdinal>()
                                  .Ctx<ffi::RunId>());

#if XLA_FFI_API_MINOR >= 6
ffi::Error Locate(S64Out facts, ffi::Context context) {
  auto device = context.get<ffi::LogicalDeviceInfo>();
  if (!device.has_value()) return device.error();
  int64_t found[] = {device->replica_id, device->partition_id, device->replica_count, device->partition_count};
  std::memcpy(facts->typed_data(), found, sizeof found);
  return ffi::Error::Success();
}
XLA_FFI_DEFINE_HANDLER_SYMBOL(locate, Locate, ffi::Ffi::Bind().Ret<ffi::Buffer<ffi::S64>>().Ctx());

ffi::Error LocateEarly(ffi::Context context) {
  auto device = context.get<ffi::LogicalDeviceInfo>();
  return device.has_value() ? ffi::Error::Success() : device.error();
}
XLA_FFI_DEFINE_HANDLER_SYMBOL(locate_early, LocateEarly, ffi::Ffi::BindInstantiate().Ctx());
#endif

// It doubles each element in a task of its own, through scratch memory, and completes later.
ffi::Future Twice(F32 x, F32Out y, ffi::ThreadPool pool, ffi::ScratchAllocator scratch) {
  float* copy = (float*)*scratch.Allocate(x.size_bytes());
  std::memcpy(copy, x.typed_data(), x.size_bytes());
  ffi::CountDownPromise promise(x.element_count());
  ffi::Future future(promise);
  for (size_t i = 0; i < x.element_count(); i++) {
    pool.Schedule([promise, value = copy[i], out = y->typed_data() + i]() mutable {
      *out = 2 * value;
      promise.CountDown(value < 0 ? ffi::Error(ffi::ErrorCode::kOutOfRange, "a task failed") : ffi::Error::Success());
    });
  }
  return future;
}
XLA_FFI_DEFINE_HANDLER_SYMBOL(twice, Twice,
                              ffi::Ffi::Bind().Arg<F32>().Ret<F32>().Ctx<ffi::ThreadPool>()
                                  .Ctx<ffi::ScratchAllocator>());

// Each call site counts its calls from an attribute. The initialize stage gives each call the step.
extern "C" {
int live_counters = 0;
}
struct Counter {
  static ffi::TypeId id;
  explicit Counter(int32_t value) : value(value) { live_counters++; }
  ~Counter() { live_counters--; }
  int32_t value;
};
ffi::TypeId Counter::id = {};
ffi::TypeInfo counter_info = ffi::MakeTypeInfo<Counter>();
ffi::ErrorOr<std::unique_ptr<Counter>> NewCounter(int32_t start) { return std::make_unique<Counter>(start); }
ffi::ErrorOr<std::unique_ptr<Counter>> NewStep() { return std::make_unique<Counter>(10); }
ffi::Error Count(Counter* counter, ffi::ResultBuffer<ffi::S32> y) {
  *y->typed_data() = counter->value++;
  return ffi::Error::Success();
}
ffi::Error Stride(Counter* counter, Counter* step, ffi::ResultBuffer<ffi::S32> y) {
  *y->typed_data() = counter->value += step->value++;
  return ffi::Error::Success();
}
XLA_FFI_DEFINE_HANDLER_SYMBOL(new_counter, NewCounter, ffi::Ffi::BindInstantiate().Attr<int32_t>("start"));
XLA_FFI_DEFINE_HANDLER_SYMBOL(new_step, NewStep, ffi::Ffi::BindInitialize());
XLA_FFI_DEFINE_HANDLER_SYMBOL(count, Count, ffi::Ffi::Bind().Ctx<ffi::State<Counter>>().Ret<ffi::Buffer<ffi::S32>>());
XLA_FFI_DEFINE_HANDLER_SYMBOL(stride, Stride,
                              ffi::Ffi::Bind().Ctx<ffi::State<Counter>>().Ctx<ffi::Initialized<Counter>>()
                                  .Ret<ffi::Buffer<ffi::S32>>());

// It reads a counter that the run's caller supplies.
XLA_FFI_DEFINE_HANDLER_SYMBOL(count_given, Count,
                              ffi::Ffi::Bind().Ctx<ffi::UserData<Counter>>().Ret<ffi::Buffer<ffi::S32>>());

extern "C" void* counter_id() { return &Counter::id; }
extern "C" void* counter_type() { return &counter_info; }

// Where the host supplies XLA_FFI_GetApi, the library registers a type and a handler by itself.
extern "C" const XLA_FFI_Api* XLA_FFI_GetApi() __attribute__((weak));
static bool registered = XLA_FFI_GetApi &&
    !ffi::Ffi::RegisterTypeId(XLA_FFI_GetApi(), "Counter", &Counter::id, counter_info) &&
    !ffi::Ffi::RegisterStaticHandler(XLA_FFI_GetApi(), "own_count", "Host", {new_counter, nullptr, nullptr, count});
