// Preloaded into a program, this adds a byte to the file SYNCS_FILE for each sync, and SYNCS_DELAY_US to its time.

#define _GNU_SOURCE
#include <fcntl.h>
#include <stdlib.h>
#include <sys/syscall.h>
#include <unistd.h>

static int slowly(long call, int fd) {
    int tally = open(getenv("SYNCS_FILE"), O_WRONLY | O_APPEND | O_CREAT | O_CLOEXEC, 0600);
    if (write(tally, ".", 1) != 1 || close(tally) != 0) {
        abort();
    }
    usleep(atoi(getenv("SYNCS_DELAY_US")));
    return syscall(call, fd);
}

int fsync(int fd) { return slowly(SYS_fsync, fd); }

int fdatasync(int fd) { return slowly(SYS_fdatasync, fd); }
