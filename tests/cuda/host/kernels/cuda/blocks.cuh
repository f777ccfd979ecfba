// Stands in for the real header, so that g++ can compile the hand-written CUDA kernels.
#pragma once

#include <pthread.h>

#include <cstdint>
#include <thread>
#include <vector>

#define __device__

namespace kernels {

struct Block {
  // Few and odd, so that short rows already wrap around, and some threads get nothing.
  static constexpr int kThreads = 3;

  int index;
  double* values;
  pthread_barrier_t* barrier;

  int thread() const { return index; }

  template <typename Real, typename Combine>
  Real reduce(Real value, Combine combine) const {
    values[index] = value;
    pthread_barrier_wait(barrier);
    Real total = values[0];
    for (int other = 1; other < kThreads; ++other) {
      total = combine(total, Real(values[other]));
    }
    pthread_barrier_wait(barrier);
    return total;
  }
};

template <typename Body>
void for_each_block(int64_t count, const Body& body) {
  double values[Block::kThreads];
  pthread_barrier_t barrier;
  pthread_barrier_init(&barrier, nullptr, Block::kThreads);
  std::vector<std::thread> threads;
  for (int thread = 0; thread < Block::kThreads; ++thread) {
    threads.emplace_back([&, thread] {
      for (int64_t index = count - 1; index >= 0; --index) {
        body(Block{thread, values, &barrier}, index);
      }
    });
  }
  for (std::thread& thread : threads) {
    thread.join();
  }
  pthread_barrier_destroy(&barrier);
}

template <typename Body>
void for_each_thread(int64_t count, const Body& body) {
  for (int64_t index = count - 1; index >= 0; --index) {
    body(index);
  }
}

}  // namespace kernels
