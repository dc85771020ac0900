/* The parts of the DLPack ABI (major version 1) that are used here, under shorter names. */
#ifndef GRADRAIL_DLPACK_ABI_H
#define GRADRAIL_DLPACK_ABI_H

#include <stdint.h>

enum { DL_CPU = 1 };
enum { DL_INT = 0, DL_UINT = 1, DL_FLOAT = 2, DL_BFLOAT = 4, DL_BOOL = 6 };

typedef struct {
    void *data;
    int32_t device_type, device_id, dims;
    uint8_t code, bits;
    uint16_t lanes;
    int64_t *shape, *strides;
    uint64_t byte_offset;
} View;

typedef struct Managed {
    uint32_t major, minor;
    void *context;
    void (*deleter)(struct Managed *self);
    uint64_t flags;
    View view;
} Managed;

typedef struct {
    uint32_t major, minor;
    void *older, *allocate, *export_managed;
    int (*import_managed)(Managed *managed, void **tensor);
    int (*view)(void *tensor, View *out);
} Exchange;

#endif
