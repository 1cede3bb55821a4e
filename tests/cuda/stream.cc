// Streams that run late, events, and the controls that tests have over them.

#include <sys/prctl.h>

#include <chrono>
#include <condition_variable>
#include <deque>
#include <mutex>
#include <thread>

#include "stand_in.h"

using Clock = std::chrono::steady_clock;
using Micros = std::chrono::microseconds;

static const Micros USUAL_DELAY{200};

struct Work {
  std::function<void()> run;
  Clock::time_point due;
  bool from_engine;
};

struct Stream {
  Context *context;
  // The front is running.
  std::deque<Work> queue{};
  uint64_t submitted = 0, finished = 0;
  std::condition_variable changed{};
};

struct Event {
  Context *context;
  Stream *stream = nullptr;
  uint64_t position = 0;
};

static std::mutex stream_lock;
// Never destroyed, since streams may wait on it while the process exits.
static auto &resumed = *new std::condition_variable;
static bool stalled;
static Micros engine_delay = USUAL_DELAY;
static std::atomic<Result> next_launch{SUCCESS};
static std::atomic<uint64_t> engine_launches{0}, unfinished{0};

// The controls touch only work from the engine's thread, so that a test's guards still work.
extern "C" void standInStall(bool stall) {
  std::lock_guard guard(stream_lock);
  stalled = stall;
  resumed.notify_all();
}

extern "C" void standInDelay(uint64_t microseconds) {
  std::lock_guard guard(stream_lock);
  engine_delay = Micros(microseconds);
}

// The next launch is refused with this code. With ILLEGAL_ADDRESS it faults as it runs instead, and
// takes its context with it.
extern "C" void standInFailLaunch(Result failure) { next_launch = failure; }

extern "C" uint64_t standInLaunches() { return engine_launches; }

extern "C" uint64_t standInUnfinished() { return unfinished; }

static void run_stream(Stream *stream) {
  prctl(PR_SET_NAME, "stand-in-stream");
  std::unique_lock guard(stream_lock);
  for (;;) {
    stream->changed.wait(guard, [&] { return !stream->queue.empty(); });
    Work &work = stream->queue.front();
    while (Clock::now() < work.due) stream->changed.wait_until(guard, work.due);
    resumed.wait(guard, [&] { return !(stalled && work.from_engine); });
    guard.unlock();
    if (!stream->context->fault) work.run();
    guard.lock();
    stream->queue.pop_front();
    stream->finished++;
    unfinished--;
    stream->changed.notify_all();
  }
}

static Result check_stream(const Stream *stream) {
  // CU_STREAM_LEGACY and CU_STREAM_PER_THREAD are 1 and 2.
  if ((uintptr_t)stream <= 2) die("a default stream was used, which other work waits for");
  return check_context(stream->context);
}

Result enqueue(Stream *stream, std::function<void()> work) {
  TRY(check_stream(stream));
  bool from_engine = on_engine_thread();
  std::lock_guard guard(stream_lock);
  auto due = Clock::now() + (from_engine ? engine_delay : USUAL_DELAY);
  stream->queue.push_back({std::move(work), due, from_engine});
  unfinished++;
  if (stream->submitted++ == 0) std::thread(run_stream, stream).detach();
  stream->changed.notify_all();
  return SUCCESS;
}

Result enqueue_kernel(Stream *stream, std::function<void()> work) {
  if (!on_engine_thread()) return enqueue(stream, std::move(work));
  Result failure = next_launch.exchange(SUCCESS);
  if (failure && failure != ILLEGAL_ADDRESS) return failure;
  if (failure) work = [=] { stream->context->fault = failure; };
  TRY(enqueue(stream, std::move(work)));
  engine_launches++;
  return SUCCESS;
}

static Result wait_for(Stream *stream, uint64_t position) {
  std::unique_lock guard(stream_lock);
  stream->changed.wait(guard, [&] { return stream->finished >= position; });
  return stream->context->fault;
}

static Result query(Stream *stream, uint64_t position) {
  std::lock_guard guard(stream_lock);
  return stream->finished >= position ? stream->context->fault.load() : NOT_READY;
}

static uint64_t end_of(Stream *stream) {
  std::lock_guard guard(stream_lock);
  return stream->submitted;
}

API cuStreamCreate(Stream **stream, unsigned) {
  TRY(check_context());
  *stream = new Stream{current()};
  return SUCCESS;
}

API cuStreamCreateWithPriority(Stream **stream, unsigned flags, int) {
  return cuStreamCreate(stream, flags);
}

// Its work still runs, and events may refer to it, so it stays.
API cuStreamDestroy_v2(Stream *stream) { return check_stream(stream); }

API cuStreamQuery(Stream *stream) {
  TRY(check_stream(stream));
  return query(stream, end_of(stream));
}

API cuStreamSynchronize(Stream *stream) {
  may_block(__func__);
  TRY(check_stream(stream));
  return wait_for(stream, end_of(stream));
}

API cuLaunchHostFunc(Stream *stream, void (*function)(void *), void *argument) {
  return enqueue(stream, [=] { function(argument); });
}

API cuEventCreate(Event **event, unsigned) {
  TRY(check_context());
  *event = new Event{current()};
  return SUCCESS;
}

static Result check_event(const Event *event) {
  if (!event) return INVALID_HANDLE;
  if (!event->context) die("an event was used after it was destroyed");
  return check_context(event->context);
}

API cuEventRecord(Event *event, Stream *stream) {
  TRY(check_event(event));
  TRY(check_stream(stream));
  event->position = end_of(stream);
  event->stream = stream;
  return SUCCESS;
}

API cuEventQuery(Event *event) {
  TRY(check_event(event));
  return event->stream ? query(event->stream, event->position) : SUCCESS;
}

API cuEventSynchronize(Event *event) {
  may_block(__func__);
  TRY(check_event(event));
  return event->stream ? wait_for(event->stream, event->position) : SUCCESS;
}

// It is kept, so that a later use is caught.
API cuEventDestroy_v2(Event *event) {
  if (!event || !event->context) return INVALID_HANDLE;
  event->context = nullptr;
  return SUCCESS;
}
