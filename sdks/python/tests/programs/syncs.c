// Preloaded into a program, this holds each sync until the model in `disk.py` has dealt with it.
// The real disk is never synced, since only the model loses power.

#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <sys/socket.h>
#include <sys/un.h>
#include <unistd.h>

int fsync(int fd) {
    // The path starts with a zero byte, which makes it a name in Linux's abstract namespace.
    struct sockaddr_un address = {.sun_family = AF_UNIX};
    char *end = stpcpy(address.sun_path + 1, getenv("MODEL_DISK"));
    int disk = socket(AF_UNIX, SOCK_STREAM | SOCK_CLOEXEC, 0);
    char done;
    // Not an error code: SQLite ignores a failure to sync a folder.
    if (connect(disk, (struct sockaddr *)&address, end - (char *)&address) != 0 ||
        dprintf(disk, "%d %d\n", getpid(), fd) < 0 || read(disk, &done, 1) != 1) {
        abort();
    }
    return close(disk);
}

int fdatasync(int fd) { return fsync(fd); }
