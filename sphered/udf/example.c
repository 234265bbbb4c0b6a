/* Keeps the records that have at least `minimum` bytes. With buckets, shuffles them by length. */
#include "sphere.h"

SPHERE_UDF(keep_long) {
    const char *given = sphere_param(segment, "minimum", NULL);
    if (!given)
        return sphere_fail(out, "set `minimum` in [params]");
    size_t minimum = strtoul(given, NULL, 10);

    for (int64_t i = 0; i < segment->count; i++) {
        size_t length = sphere_length(segment, i);
        int64_t bucket = out->buckets ? (int64_t)length % out->buckets : 0;
        if (length >= minimum && sphere_write(out, bucket, sphere_record(segment, i), length))
            return -1;
    }
    return 0;
}
