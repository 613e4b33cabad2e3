// libcuda.so.1, as far as it is asked about devices. Each digit of $MOCK_CUDA is a device, whose UUID is that digit
// repeated. Device 9 has no virtual memory. With no digits there is no device, and "crash" crashes.
#include <csignal>
#include <cstdint>
#include <cstdlib>
#include <cstring>

enum { kOk = 0, kNotInitialized = 3, kNoDevice = 100, kVirtualMemory = 102 };

static const char* devices;

extern "C" {
int cuInit(unsigned) {
  devices = getenv("MOCK_CUDA");
  if (strcmp(devices, "crash") == 0) raise(SIGKILL);
  return *devices ? kOk : kNoDevice;
}
int cuGetErrorName(int, const char** out) { return *out = "CUDA_ERROR_NO_DEVICE", kOk; }
int cuGetErrorString(int, const char** out) { return *out = "no CUDA-capable device is detected", kOk; }
int cuDeviceGetCount(int* out) { return devices ? (*out = strlen(devices), kOk) : kNotInitialized; }
int cuDeviceGet(int* out, int ordinal) { return *out = devices[ordinal] - '0', kOk; }
int cuDeviceGetUuid_v2(char* out, int device) { return memset(out, device * 0x11, 16), kOk; }
int cuDeviceGetAttribute(int* out, int name, int device) { return *out = name == kVirtualMemory && device != 9, kOk; }
int cuMemGetInfo_v2(uint64_t* free, uint64_t* total) { return *free = *total = 1 << 29, kOk; }
int cuMemGetAllocationGranularity(uint64_t* out, void*, int) { return *out = 2 << 20, kOk; }

#define NOTHING(name) int name() { return kOk; }
NOTHING(cuDeviceGetPCIBusId) NOTHING(cuDevicePrimaryCtxRetain) NOTHING(cuCtxGetCurrent) NOTHING(cuCtxSetCurrent)
NOTHING(cuCtxSynchronize) NOTHING(cuThreadExchangeStreamCaptureMode) NOTHING(cuMemAddressReserve)
NOTHING(cuMemAlloc_v2) NOTHING(cuMemFree_v2)
NOTHING(cuMemAddressFree) NOTHING(cuMemCreate) NOTHING(cuMemRelease) NOTHING(cuMemMap) NOTHING(cuMemUnmap)
NOTHING(cuMemSetAccess) NOTHING(cuEventCreate) NOTHING(cuEventRecord) NOTHING(cuEventQuery) NOTHING(cuEventSynchronize)
NOTHING(cuStreamWaitEvent) NOTHING(cuStreamCreate) NOTHING(cuMemcpyAsync) NOTHING(cuStreamQuery)
NOTHING(cuStreamIsCapturing) NOTHING(cuMemExportToShareableHandle) NOTHING(cuMemImportFromShareableHandle)
}
