// The timestamp source: the processor's cycle counter, calibrated against CLOCK_MONOTONIC, or else CLOCK_MONOTONIC.

enum { CALIBRATION_NANOSECONDS = 500000, SAMPLE_ATTEMPT_COUNT = 4 };

INLINE u64 read_clock(void) {
  return unlikely(!process.use_cycle_counter) ? get_time_ns(CLOCK_MONOTONIC) : read_cycle_counter();
}

struct clock_sample {
  u64 ticks, nanoseconds;
};

// Return simultaneous values of read_clock() and CLOCK_MONOTONIC, from the attempt with the lowest latency.
static struct clock_sample sample_clocks(void) {
  struct clock_sample best_sample = {0, 0};
  u64 min_latency = -1;
  for (u32 attempt = 0; attempt < SAMPLE_ATTEMPT_COUNT; attempt++) {
    u64 start_ticks = read_clock(), nanoseconds = get_time_ns(CLOCK_MONOTONIC), latency = read_clock() - start_ticks;
    if (latency < min_latency) {
      min_latency = latency;
      best_sample = (struct clock_sample){start_ticks + latency / 2, nanoseconds};
    }
  }
  return best_sample;
}

// Update log->ticks_per_second. This runs at every chunk allocation, so the estimate improves during the run, and the
// log contains it even if the program terminates abnormally.
static void estimate_clock_frequency(struct log_header *log) {
  // The 32-bit targets have no cycle counter and no 64-bit division instruction.
  if (sizeof(uptr) < sizeof(u64) || !process.use_cycle_counter)
    return;
  struct clock_sample sample = sample_clocks();
  u64 elapsed_ticks = sample.ticks - log->start_ticks, elapsed_ns = sample.nanoseconds - log->start_monotonic;
  for (; elapsed_ticks > (u64)-1 / NANOSECONDS_PER_SECOND; elapsed_ticks /= 2)
    elapsed_ns /= 2;
  if (elapsed_ns && elapsed_ticks * NANOSECONDS_PER_SECOND >= elapsed_ns)
    store_release(log->ticks_per_second, elapsed_ticks * NANOSECONDS_PER_SECOND / elapsed_ns);
}

// Select and calibrate the clock of `log`, unless another process has done so. Return whether this process can read
// that clock. The caller must hold log->lock.
static bool initialize_clock(struct log_header *log) {
  if (log->clock != LOG_CLOCK_NONE) {
    process.use_cycle_counter = log->clock == LOG_CLOCK_COUNTER;
    return !process.use_cycle_counter || log->machine == ELF_MACHINE;
  }
  process.use_cycle_counter = has_cycle_counter();
  struct clock_sample start = sample_clocks();
  log->start_ticks = start.ticks;
  log->start_monotonic = start.nanoseconds;
  log->start_time = get_time_ns(CLOCK_REALTIME);
  log->machine = ELF_MACHINE;
  while (process.use_cycle_counter && get_time_ns(CLOCK_MONOTONIC) - start.nanoseconds < CALIBRATION_NANOSECONDS)
    continue;
  estimate_clock_frequency(log);
  store_release(log->clock, process.use_cycle_counter ? LOG_CLOCK_COUNTER : LOG_CLOCK_MONOTONIC);
  return true;
}
