/* UDFs in C or C++. There is nothing to link against:
 *
 *     gcc -O2 -shared -fPIC -I"$(python -m sphered.udf)" mine.c -o libmine.so
 *
 * Define each UDF with SPHERE_UDF(name). It returns 0, or else its job fails.
 */
#ifndef SPHERE_H
#define SPHERE_H

#include <stdint.h>
#include <stdlib.h>
#include <string.h>

typedef struct {
    const char *name;          /* the input's path */
    int64_t number;            /* the segment's place in its stage */
    const unsigned char *data; /* all its records, read-only */
    int64_t count;             /* of records */
    const int64_t *offsets;    /* record i is data[offsets[i]] up to data[offsets[i + 1]] */
    const char *const *params; /* name, value, name, value, ..., NULL */
} sphere_segment;

typedef struct {
    char *bytes;
    size_t length, capacity;
} sphere_buffer;

typedef struct {
    int64_t buckets; /* 0 if the stage does not shuffle */
    /* The rest is for the functions below. */
    int64_t room;
    sphere_buffer *lanes; /* for each bucket, its records and then their lengths */
    int (*flush)(void);
    const char *error;
} sphere_output;

#ifdef __cplusplus
#define SPHERE_UDF(name) extern "C" int name(const sphere_segment *segment, sphere_output *out)
#else
#define SPHERE_UDF(name) int name(const sphere_segment *segment, sphere_output *out)
#endif

static inline const unsigned char *sphere_record(const sphere_segment *segment, int64_t i) {
    return segment->data + segment->offsets[i];
}

static inline size_t sphere_length(const sphere_segment *segment, int64_t i) {
    return (size_t)(segment->offsets[i + 1] - segment->offsets[i]);
}

/* A value of [params]: text as it is, anything else as JSON. */
static inline const char *sphere_param(const sphere_segment *segment, const char *name,
                                       const char *otherwise) {
    for (const char *const *param = segment->params; *param; param += 2)
        if (strcmp(*param, name) == 0)
            return param[1];
    return otherwise;
}

/* Fails the segment with a message, which must outlive the UDF: `return sphere_fail(...)`. */
static inline int sphere_fail(sphere_output *out, const char *message) {
    if (!out->error)
        out->error = message;
    return -1;
}

static inline int sphere_append(sphere_buffer *buffer, const void *bytes, size_t length) {
    if (length >= buffer->capacity - buffer->length) {
        size_t capacity = 2 * buffer->capacity + length + 64;
        char *grown = (char *)realloc(buffer->bytes, capacity);
        if (!grown)
            return -1;
        buffer->bytes = grown;
        buffer->capacity = capacity;
    }
    memcpy(buffer->bytes + buffer->length, bytes, length);
    buffer->length += length;
    return 0;
}

/* Writes one record; `bucket` is 0 unless the stage shuffles. If it returns -1, so has the UDF. */
static inline int sphere_write(sphere_output *out, int64_t bucket, const void *record,
                               size_t length) {
    int64_t size = (int64_t)length;
    if (bucket < 0 || (bucket && bucket >= out->buckets))
        return sphere_fail(out, "sphere_write was given a bucket that the stage does not have");
    if (sphere_append(&out->lanes[2 * bucket], record, length) ||
        sphere_append(&out->lanes[2 * bucket + 1], &size, sizeof size))
        return sphere_fail(out, "out of memory");
    out->room -= size + (int64_t)sizeof size;
    if (out->room < 0 && out->flush())
        return sphere_fail(out, "the output could not be written");
    return 0;
}

#endif
