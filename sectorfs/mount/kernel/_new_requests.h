/* Two requests that are newer than the libfuse and the kernel headers of our users' hosts.
 *
 * Each begins as an older request does, so it can pass through libfuse and pyfuse3 as that one:
 *
 * - TMPFILE (Linux 6.1) is a CREATE of the name "/", and has the same reply.
 * - STATX (Linux 6.6) is a GETATTR with more fields, and has a reply of its own.
 */

#include <stdint.h>
#include <sys/stat.h>
#include <sys/sysmacros.h>

enum { OP_GETATTR = 3, OP_CREATE = 35, OP_TMPFILE = 51, OP_STATX = 52 };
enum { HAS_BASIC_STATS = 0x7ff, HAS_BIRTH_TIME = 0x800 };

struct request_start {
    uint32_t length, operation;
};

struct statx_time {
    int64_t seconds;
    uint32_t nanoseconds, unused;
};

struct statx_reply {
    struct statx_time valid_for;
    uint64_t unused[2];
    uint32_t mask, block_size;
    uint64_t attributes; /* the kernel ignores them */
    uint32_t nlink, uid, gid;
    uint16_t mode, padding;
    uint64_t ino, size, blocks, known_attributes;
    struct statx_time atime, btime, ctime, mtime;
    uint32_t rdev_major, rdev_minor;
    uint64_t rest[15];
};
_Static_assert(sizeof(struct statx_reply) == 288, "the size of the kernel's fuse_statx_out");

/* Gives a new request the older one's number. Returns whether it was a STATX. */
static inline int rename_request(struct request_start *request)
{
    if (request->operation == OP_TMPFILE)
        request->operation = OP_CREATE;
    if (request->operation != OP_STATX)
        return 0;
    request->operation = OP_GETATTR;
    return 1;
}

/* A birth time of 0 is not known. */
static inline struct statx_reply statx_reply_of(const struct stat *attr, double seconds,
                                                long long birth_time)
{
    return (struct statx_reply){
        .valid_for = {(int64_t)seconds, (seconds - (int64_t)seconds) * 1e9},
        .mask = HAS_BASIC_STATS | (birth_time > 0 ? HAS_BIRTH_TIME : 0),
        .block_size = attr->st_blksize,
        .nlink = attr->st_nlink,
        .uid = attr->st_uid,
        .gid = attr->st_gid,
        .mode = attr->st_mode,
        .ino = attr->st_ino,
        .size = attr->st_size,
        .blocks = attr->st_blocks,
        .atime = {attr->st_atim.tv_sec, attr->st_atim.tv_nsec},
        .btime = {birth_time / 1000000000, birth_time % 1000000000},
        .ctime = {attr->st_ctim.tv_sec, attr->st_ctim.tv_nsec},
        .mtime = {attr->st_mtim.tv_sec, attr->st_mtim.tv_nsec},
        .rdev_major = major(attr->st_rdev),
        .rdev_minor = minor(attr->st_rdev),
    };
}
