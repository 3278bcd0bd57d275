// The workloads of docs/performance.md on Gloo over loopback TCP. Forks its own ranks.
// usage: gloo_peer RANKS WORKLOAD [BYTES [STEPS]]
#include <gloo/allreduce.h>
#include <gloo/alltoall.h>
#include <gloo/barrier.h>
#include <gloo/math.h>
#include <gloo/rendezvous/context.h>
#include <gloo/rendezvous/file_store.h>
#include <gloo/transport/tcp/device.h>
#include <sys/wait.h>
#include <unistd.h>

#include <chrono>
#include <cstdio>
#include <filesystem>
#include <functional>

namespace {
constexpr int kWindow = 64, kWarmup = 10;
using Context = std::shared_ptr<gloo::Context>;

void barrier(const Context& context) {
  gloo::BarrierOptions options(context);
  gloo::barrier(options);
}

bool mesh(const Context& context) {
  int rank = context->rank, size = context->size;
  std::vector<int> got(size, rank);
  auto out = context->createUnboundBuffer(&rank, sizeof rank);
  auto in = context->createUnboundBuffer(got.data(), size * sizeof(int));
  for (int peer = 0; peer < size; peer++) {
    if (peer == rank) continue;
    in->recv(peer, 0, peer * sizeof(int), sizeof(int));
    out->send(peer, 0);
  }
  for (int i = 1; i < size; i++) in->waitRecv(), out->waitSend();
  barrier(context);
  for (int peer = 0; peer < size; peer++)
    if (got[peer] != peer) return false;
  return true;
}

double secondsPerStep(int steps, const std::function<void()>& step) {
  for (int i = 0; i < kWarmup; i++) step();
  auto start = std::chrono::steady_clock::now();
  for (int i = 0; i < steps; i++) step();
  return std::chrono::duration<double>(std::chrono::steady_clock::now() - start).count() / steps;
}

bool run(const Context& context, const std::string& workload, int bytes, int steps) {
  if (workload == "mesh") return mesh(context);
  const int rank = context->rank;
  std::vector<char> data(bytes + 1, 1);
  auto buffer = context->createUnboundBuffer(data.data(), bytes);
  auto ack = context->createUnboundBuffer(&data[bytes], 1);
  if (workload == "latency") {
    double step = secondsPerStep(steps, [&] {
      if (rank == 0) buffer->send(1, 0), buffer->waitSend();
      buffer->recv(1 - rank, 0), buffer->waitRecv();
      if (rank == 1) buffer->send(0, 0), buffer->waitSend();
    });
    if (rank == 0) printf("latency %.2f us\n", step / 2 * 1e6);
  } else if (workload == "stream") {
    double step = secondsPerStep(steps, [&] {
      for (int i = 0; i < kWindow; i++) rank == 0 ? buffer->send(1, 0) : buffer->recv(0, 0);
      for (int i = 0; i < kWindow; i++) rank == 0 ? buffer->waitSend() : buffer->waitRecv();
      if (rank == 0) ack->recv(1, 1), ack->waitRecv();
      else ack->send(0, 1), ack->waitSend();
    });
    if (rank == 0) printf("stream %.0f msg/s\n", kWindow / step);
  } else if (workload == "barrier") {
    double step = secondsPerStep(steps, [&] { barrier(context); });
    if (rank == 0) printf("barrier %.2f us\n", step * 1e6);
  } else if (workload == "allreduce") {
    std::vector<float> input(bytes / sizeof(float), 1), sums(input.size());
    gloo::AllreduceOptions options(context);
    options.setInput(input.data(), input.size());
    options.setOutput(sums.data(), sums.size());
    options.setReduceFunction(static_cast<void (*)(void*, const void*, const void*, size_t)>(gloo::sum<float>));
    double step = secondsPerStep(steps, [&] { gloo::allreduce(options); });
    if (sums.at(0) != context->size) return false;
    if (rank == 0) printf("allreduce %.2f us\n", step * 1e6);
  } else if (workload == "alltoall") {
    std::vector<char> dealt(bytes / context->size * context->size);
    gloo::AlltoallOptions options(context);
    options.setInput(data.data(), dealt.size());
    options.setOutput(dealt.data(), dealt.size());
    double step = secondsPerStep(steps, [&] { gloo::alltoall(options); });
    if (rank == 0) printf("alltoall %.2f us\n", step * 1e6);
  } else {
    return false;
  }
  barrier(context);
  return true;
}
}  // namespace

int main(int argc, char** argv) {
  if (argc < 3) return 2;
  const int size = atoi(argv[1]);
  char directory[] = "/dev/shm/gloo-XXXXXX";
  if (!mkdtemp(directory)) return 2;
  for (int rank = 0; rank < size; rank++) {
    if (fork() != 0) continue;
    auto device = gloo::transport::tcp::CreateDevice(gloo::transport::tcp::attr("127.0.0.1"));
    gloo::rendezvous::FileStore store(directory);
    auto context = std::make_shared<gloo::rendezvous::Context>(rank, size);
    context->setTimeout(std::chrono::seconds(120));
    context->connectFullMesh(store, device);
    return run(context, argv[2], argc > 3 ? atoi(argv[3]) : 8, argc > 4 ? atoi(argv[4]) : 1000) ? 0 : 1;
  }
  int failed = 0;
  for (int status; wait(&status) > 0;) failed |= status;
  std::filesystem::remove_all(directory);
  return failed != 0;
}
