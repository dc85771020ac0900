/* Whether two leaves of a batch share a byte. */
#include <stdlib.h>

#include "batch.h"

typedef struct {
    uintptr_t begin, end;
} Span;

static const Span *insertion_sort(Span *spans, size_t count) {
    for (size_t i = 1; i < count; i++) {
        Span span = spans[i];
        size_t j = i;
        for (; j > 0 && spans[j - 1].begin > span.begin; j--) spans[j] = spans[j - 1];
        spans[j] = span;
    }
    return spans;
}

/* A radix sort on the bits that differ: qsort's callbacks would cost more than the clip itself. */
static const Span *sort(Span *from, Span *to, size_t count) {
    if (count <= 32) return insertion_sort(from, count);
    uintptr_t differing = 0;
    for (size_t i = 1; i < count; i++) differing |= from[i].begin ^ from[0].begin;
    for (unsigned shift = 0; differing; shift += 8, differing >>= 8) {
        for (; !(differing & 1); differing >>= 1) shift++;
        size_t starts[257] = {0};
        for (size_t i = 0; i < count; i++) starts[(from[i].begin >> shift & 255) + 1]++;
        for (size_t digit = 1; digit < 256; digit++) starts[digit] += starts[digit - 1];
        for (size_t i = 0; i < count; i++) to[starts[from[i].begin >> shift & 255]++] = from[i];
        Span *swap = from;
        from = to;
        to = swap;
    }
    return from;
}

int batch_overlaps(const Batch *batch) {
    Span *spans = malloc((2 * batch->count + 1) * sizeof *spans);
    size_t count = 0;
    int found = 0;
    if (!spans) return -1;
    for (const Leaf *leaf = batch->leaves; leaf < batch->leaves + batch->count; leaf++) {
        uintptr_t begin = (uintptr_t)leaf->data;
        if (leaf->size) spans[count++] = (Span){begin, begin + leaf->size * format_size(leaf->format)};
    }
    const Span *sorted = sort(spans, spans + count, count);
    for (size_t i = 1; i < count; i++) found |= sorted[i].begin < sorted[i - 1].end;
    free(spans);
    return found;
}
