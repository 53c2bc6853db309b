#include "core/parallel.h"

#include <algorithm>
#include <atomic>
#include <chrono>
#include <condition_variable>
#include <mutex>
#include <thread>

#ifndef _WIN32
#include <pthread.h>
#endif

namespace fuser {
namespace {

// How long an idle worker stays awake: waking one takes as long as a small product.
constexpr std::chrono::microseconds kSpin{200};

struct Job {
  void (*task)(void*, size_t);
  void* data;
  size_t count;
  std::atomic<size_t> next{0};

  void work() {
    for (size_t index; (index = next++) < count;) task(data, index);
  }
};

// Never destroyed: its workers sleep until the process ends.
class Pool {
 public:
  void run(Job& job, size_t helpers) {
    if (taken_.exchange(true)) return job.work();
    hire(helpers);
    {
      std::lock_guard lock(mutex_);
      job_ = &job;
      helpers_ = helpers;
      ++generation_;
    }
    posted_.notify_all();
    job.work();
    {
      std::lock_guard lock(mutex_);
      job_ = nullptr;  // a worker that wakes late must not join
    }
    while (working_ > 0) std::this_thread::yield();
    taken_ = false;
  }

 private:
  void hire(size_t helpers) {
    try {
      for (; workers_ < helpers; ++workers_) std::thread(&Pool::serve, this, workers_).detach();
    } catch (const std::exception&) {
      // Fewer threads give the same result.
    }
  }

  void serve(size_t rank) {
    for (uint64_t seen = 0;;) {
      std::unique_lock lock(mutex_);
      posted_.wait(lock, [&] { return generation_ != seen; });
      seen = generation_;
      if (rank >= helpers_) continue;
      Job* job = job_;
      if (job) ++working_;
      lock.unlock();
      if (job) {
        job->work();
        --working_;
      }
      const auto until = std::chrono::steady_clock::now() + kSpin;
      while (generation_ == seen && std::chrono::steady_clock::now() < until) std::this_thread::yield();
    }
  }

  std::atomic<bool> taken_{false};
  size_t workers_ = 0;  // belongs to whoever has taken the pool

  std::mutex mutex_;
  std::condition_variable posted_;
  Job* job_ = nullptr;
  size_t helpers_ = 0;
  std::atomic<uint64_t> generation_{0};
  std::atomic<size_t> working_{0};
};

Pool& shared_pool() {
  static Pool* pool = [] {
#ifndef _WIN32
    // A forked child has none of the workers, and may have inherited a locked mutex.
    pthread_atfork(nullptr, nullptr, [] { new (&shared_pool()) Pool; });
#endif
    return new Pool;
  }();
  return *pool;
}

void run_tasks(void* context, void (*task)(void*, size_t), void* data, size_t count) {
  const size_t threads = std::min(reinterpret_cast<size_t>(context), count);
  Job job{task, data, count};
  threads > 1 ? shared_pool().run(job, threads - 1) : job.work();
}

}  // namespace

Executor pool_executor(int64_t threads) { return {run_tasks, reinterpret_cast<void*>(size_t(threads))}; }

}  // namespace fuser
