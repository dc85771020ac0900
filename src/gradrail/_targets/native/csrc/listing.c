#include "listing.h"

#include <stdlib.h>

/* How many rows ahead of the copy the cache is asked for a row, and for how much of it. */
#define ROWS_AHEAD 8
#define BYTES_AHEAD 512

typedef struct Listed Listed;

int are_in_range(const Stored *stored, size_t length) {
    for (size_t i = 0; i < stored->values.axis; i++)
        if ((uint64_t)stored->indices[(int64_t)i * stored->stride] >= length) return 0;
    return 1;
}

/* A stable radix sort by row. It returns whichever of the two arrays ends up with the result. */
static Listed *sorted(Listed *from, Listed *to, size_t count, size_t length) {
    for (unsigned shift = 0; count && shift < 8 * sizeof length && (length - 1) >> shift; shift += 8) {
        size_t starts[257] = {0};
        for (size_t i = 0; i < count; i++) starts[1 + (from[i].row >> shift & 255)]++;
        for (size_t digit = 1; digit < 256; digit++) starts[digit] += starts[digit - 1];
        for (size_t i = 0; i < count; i++) to[starts[from[i].row >> shift & 255]++] = from[i];
        Listed *filled = to;
        to = from;
        from = filled;
    }
    return from;
}

static size_t run_at(const Listed *rows, size_t left) {
    size_t length = 1;
    while (length < left && rows[length].row == rows->row) length++;
    return length;
}

#define SUM_AS(Stored, Wide, widen, narrow)                                                  \
    for (size_t start = 0; start < width; start += CODE_BLOCK) {                             \
        const size_t n = width - start < CODE_BLOCK ? width - start : CODE_BLOCK;            \
        Wide totals[CODE_BLOCK];                                                             \
        memset(totals, 0, n * sizeof *totals);                                               \
        for (size_t k = 0; k < count; k++) {                                                 \
            const Stored *terms = (const Stored *)(const void *)run[k].gradient + start;     \
            for (size_t i = 0; i < n; i++) totals[i] += widen(terms[i]);                     \
        }                                                                                    \
        for (size_t i = 0; i < n; i++) ((Stored *)sum)[start + i] = narrow(totals[i]);       \
    }

/* Adds up the gradients of one row, in float32 at least. */
static void sum_run(Format format, const Listed *run, size_t count, size_t width, void *sum) {
    if (format == F32) SUM_AS(float, float, , )
    if (format == F64) SUM_AS(double, double, , )
    if (format == BF16) SUM_AS(uint16_t, float, widen_bf16, narrow_bf16)
    if (format == F16) SUM_AS(uint16_t, float, widen_f16, narrow_f16)
}

Listing *new_listing(const Stored *stored, size_t length, size_t slots) {
    const Leaf *values = &stored->values;
    const size_t count = values->axis, width = count ? values->size / count : 0;
    const size_t bytes = bytes_of(values->format, width);
    Listing *listing = malloc(sizeof *listing + 2 * count * sizeof(Listed));
    if (!listing) return NULL;
    for (size_t i = 0; i < count; i++)
        listing->rows[i] = (Listed){(size_t)stored->indices[(int64_t)i * stored->stride],
                                    bytes ? values->data + i * bytes : NULL};
    const Listed *all = sorted(listing->rows, listing->rows + count, count, length);

    size_t repeated = 0;
    for (size_t i = 0, run; i < count; i += run) repeated += (run = run_at(all + i, count - i)) > 1;
    listing->count = 0;
    listing->width = width;
    listing->piece = LISTED_BYTES / (slots * sizeof(double)) / CODE_BLOCK * CODE_BLOCK;
    char *sum = listing->sums = malloc(repeated * bytes + 1);
    if (!sum) return free(listing), NULL;
    for (size_t i = 0, run; i < count; i += run) {
        Listed own = all[i];
        if ((run = run_at(all + i, count - i)) > 1) {
            sum_run(values->format, all + i, run, width, sum);
            own.gradient = sum;
            sum += bytes;
        }
        listing->rows[listing->count++] = own;
    }
    return listing;
}

void free_listing(Listing *listing) {
    if (listing) free(listing->sums);
    free(listing);
}

static const char *row_in(const Listing *listing, const char *table, size_t bytes, size_t number) {
    return table ? table + listing->rows[number].row * bytes : listing->rows[number].gradient;
}

static void fetch_row(const char *row, size_t bytes) {
#ifdef __GNUC__
    for (size_t offset = 0; offset < bytes && offset < BYTES_AHEAD; offset += 64) __builtin_prefetch(row + offset);
#endif
    (void)row, (void)bytes;
}

void gather_rows(const Listing *listing, Format format, const char *table, size_t start, size_t size, char *to) {
    const size_t bytes = bytes_of(format, listing->width);
    size_t number = start / listing->width, offset = bytes_of(format, start % listing->width);
    for (size_t left = bytes_of(format, size); left; number++, offset = 0) {
        const size_t length = bytes - offset < left ? bytes - offset : left;
        if (number + ROWS_AHEAD < listing->count) fetch_row(row_in(listing, table, bytes, number + ROWS_AHEAD), bytes);
        memcpy(to, row_in(listing, table, bytes, number) + offset, length);
        to += length;
        left -= length;
    }
}

void scatter_rows(const Listing *listing, Format format, char *table, size_t start, size_t size, const char *from) {
    const size_t bytes = bytes_of(format, listing->width);
    size_t number = start / listing->width, offset = bytes_of(format, start % listing->width);
    for (size_t left = bytes_of(format, size); left; number++, offset = 0) {
        const size_t length = bytes - offset < left ? bytes - offset : left;
        memcpy(table + listing->rows[number].row * bytes + offset, from, length);
        from += length;
        left -= length;
    }
}
