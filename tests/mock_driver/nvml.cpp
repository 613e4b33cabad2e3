// libnvidia-ml.so.1 for the machine described in the file $MOCK_MACHINE, which is read again at each device count:
//
//   init STATUS
//   gpu UUID NAME TOTAL USED UTILIZATION
//   mig UUID NAME TOTAL USED UTILIZATION    an instance of the last gpu
//   process PID BYTES KINDS BUSY            on the last of either; KINDS has C for compute and G for graphics
#include <cstdint>
#include <cstdlib>
#include <cstring>
#include <fstream>
#include <string>
#include <vector>

enum { kOk = 0, kNotSupported = 3, kNotFound = 6, kTooSmall = 7 };

struct Process { unsigned pid; uint64_t bytes; std::string kinds; unsigned busy; };
struct Gpu {
  std::string uuid, name;
  uint64_t total, used;
  unsigned utilization, minor;
  std::vector<Process> processes;
  std::vector<Gpu> instances;
};
struct Memory { unsigned version; uint64_t total, reserved, free, used; };
struct ProcessInfo { unsigned pid; uint64_t bytes; unsigned instances[2]; };
struct Sample { unsigned pid; uint64_t time; unsigned sm, others[3]; };

static std::vector<Gpu> gpus;

static int load() {
  std::ifstream file(getenv("MOCK_MACHINE"));
  int status = kOk;
  Gpu* last = nullptr;
  gpus.clear();
  for (std::string word; file >> word;) {
    if (word == "init") {
      file >> status;
    } else if (word == "process") {
      Process& process = last->processes.emplace_back();
      file >> process.pid >> process.bytes >> process.kinds >> process.busy;
    } else {
      last = &(word == "gpu" ? gpus : gpus.back().instances).emplace_back();
      file >> last->uuid >> last->name >> last->total >> last->used >> last->utilization;
      last->minor = gpus.size() - 1;
    }
  }
  return status;
}

template <class T>
static int give(const std::vector<T>& items, unsigned* count, T* out) {
  bool fits = items.size() <= *count;
  *count = items.size();
  for (size_t at = 0; fits && at < items.size(); at++) out[at] = items[at];
  return fits ? kOk : kTooSmall;
}

static int list(Gpu* gpu, char kind, unsigned* count, ProcessInfo* out) {
  std::vector<ProcessInfo> found;
  for (Process& process : gpu->processes)
    if (process.kinds.find(kind) != std::string::npos) found.push_back({process.pid, process.bytes, {~0u, ~0u}});
  return give(found, count, out);
}

extern "C" {
int nvmlInit_v2() { return load(); }
int nvmlShutdown() { return kOk; }
int nvmlSystemGetDriverVersion(char* out, unsigned) { return strcpy(out, "570.1"), kOk; }
int nvmlSystemGetCudaDriverVersion_v2(int* out) { return *out = 12080, kOk; }
int nvmlDeviceGetCount_v2(unsigned* out) { return load(), *out = gpus.size(), kOk; }
int nvmlDeviceGetHandleByIndex_v2(unsigned index, Gpu** out) { return *out = &gpus[index], kOk; }
int nvmlDeviceGetUUID(Gpu* gpu, char* out, unsigned) { return strcpy(out, gpu->uuid.c_str()), kOk; }
int nvmlDeviceGetName(Gpu* gpu, char* out, unsigned) { return strcpy(out, gpu->name.c_str()), kOk; }
int nvmlDeviceGetMinorNumber(Gpu* gpu, unsigned* out) { return *out = gpu->minor, kOk; }
int nvmlDeviceGetUtilizationRates(Gpu* gpu, unsigned* out) { return *out = gpu->utilization, kOk; }
int nvmlDeviceGetMigMode(Gpu* gpu, unsigned* mode, unsigned*) { return *mode = !gpu->instances.empty(), kOk; }
int nvmlDeviceGetMaxMigDeviceCount(Gpu*, unsigned* out) { return *out = 7, kOk; }
int nvmlDeviceGetMigDeviceHandleByIndex(Gpu* gpu, unsigned slot, Gpu** out) {
  return slot < gpu->instances.size() ? (*out = &gpu->instances[slot], kOk) : kNotFound;
}
int nvmlDeviceGetMemoryInfo_v2(Gpu* gpu, Memory* out) {
  *out = {out->version, gpu->total, 0, gpu->total - gpu->used, gpu->used};
  return gpu->total ? kOk : kNotSupported;
}
int nvmlDeviceGetComputeRunningProcesses_v3(Gpu* gpu, unsigned* n, ProcessInfo* out) { return list(gpu, 'C', n, out); }
int nvmlDeviceGetGraphicsRunningProcesses_v3(Gpu* gpu, unsigned* n, ProcessInfo* out) { return list(gpu, 'G', n, out); }
int nvmlDeviceGetProcessUtilization(Gpu* gpu, Sample* out, unsigned* count, uint64_t since) {
  std::vector<Sample> samples;
  for (Process& process : gpu->processes)
    if (process.busy) samples.push_back({process.pid, since, 50, {}});
  return samples.empty() ? kNotFound : give(samples, count, out);
}
}
