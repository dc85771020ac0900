/* The rows that a sparse gradient lists. A pass sees them as one dense leaf, a piece at a time.
 * ../../listing.py does the same for the other targets. Nothing here touches Python. */
#ifndef GRADRAIL_LISTING_H
#define GRADRAIL_LISTING_H

#include "batch.h"

/* The room on the stack for one piece of all the slots. */
#define LISTED_BYTES ((size_t)1 << 16)

struct Listing {
    size_t count, width; /* of the distinct rows, and the entries of each */
    size_t piece;        /* entries */
    char *sums;          /* the gradients of the rows that are listed more than once */
    struct Listed {
        size_t row;
        const char *gradient;
    } rows[]; /* in order */
};

/* The stored form of a sparse gradient with one sparse axis. `stride` is that of the indices. */
typedef struct {
    const int64_t *indices;
    int64_t stride;
    Leaf values;
} Stored;

int are_in_range(const Stored *stored, size_t length);
/* For a table with `length` rows, and a program with so many slots. Gives NULL when out of memory. */
Listing *new_listing(const Stored *stored, size_t length, size_t slots);
void free_listing(Listing *listing);

/* These copy `size` entries of the listed rows, from `start` on. A `table` of NULL is the gradient. */
void gather_rows(const Listing *listing, Format format, const char *table, size_t start, size_t size, char *to);
void scatter_rows(const Listing *listing, Format format, char *table, size_t start, size_t size, const char *from);

#endif
