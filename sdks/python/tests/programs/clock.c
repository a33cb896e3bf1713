// Preloaded into a program, this changes the clocks that Onceward's native module reads, and no others.
// The file that CLOCK_SHIFTS names has two numbers of seconds: one for the time of day, and one for the monotonic
// clock.

#define _GNU_SOURCE
#include <dlfcn.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <sys/syscall.h>
#include <sys/time.h>
#include <time.h>
#include <unistd.h>

static long shift(void *caller, clockid_t clock) {
    Dl_info library;
    long day = 0, monotonic = 0;
    FILE *file;
    if (dladdr(caller, &library) && strstr(library.dli_fname, "_native") &&
        (file = fopen(getenv("CLOCK_SHIFTS"), "r"))) {
        if (fscanf(file, "%ld %ld", &day, &monotonic) != 2) abort();
        fclose(file);
    }
    return clock == CLOCK_REALTIME ? day : monotonic;
}

int clock_gettime(clockid_t clock, struct timespec *time) {
    int failed = syscall(SYS_clock_gettime, clock, time);
    time->tv_sec += shift(__builtin_return_address(0), clock);
    return failed;
}

int gettimeofday(struct timeval *time, void *zone) {
    int failed = syscall(SYS_gettimeofday, time, zone);
    time->tv_sec += shift(__builtin_return_address(0), CLOCK_REALTIME);
    return failed;
}
