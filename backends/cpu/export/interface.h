#ifndef TCOMPILER_INTERFACE_1
#define TCOMPILER_INTERFACE_1

#include <stdint.h>

/* Element types. A complex number is two reals, and a bool one byte that is 0 or 1. */
enum {
    TC_BOOL = 0x101,
    TC_INT8 = 0x201, TC_INT16 = 0x202, TC_INT32 = 0x204, TC_INT64 = 0x208,
    TC_UINT8 = 0x301, TC_UINT16 = 0x302, TC_UINT32 = 0x304, TC_UINT64 = 0x308,
    TC_FLOAT32 = 0x404, TC_FLOAT64 = 0x408,
    TC_COMPLEX64 = 0x508, TC_COMPLEX128 = 0x510
};

/* What the functions return. The report's message then names the cause. */
enum {
    TC_OK,
    TC_WRONG_CPU,       /* this processor lacks a feature that the kernel needs */
    TC_BAD_ARGUMENT,    /* a wrong type, kind, flag or pointer, or a result that overlaps */
    TC_BAD_SHAPE,       /* a wrong order or extent */
    TC_BAD_STRUCTURE,   /* the levels of a sparse operand are malformed */
    TC_OUT_OF_RANGE,    /* an index operand or a number is out of range */
    TC_TOO_LARGE,       /* a tensor would have more entries than can be counted */
    TC_NO_MEMORY,
    TC_SMALL_WORKSPACE
};

/* A sparse tensor is a tree with one level for each mode, from the root down. */
enum {
    TC_DENSE,       /* node p of the level above has the children p * extent + coordinate */
    TC_COMPRESSED,  /* it has the children starts[p] up to starts[p + 1] */
    TC_SINGLETON,   /* it has one child, p. COO is one compressed level, and then these */
    TC_WITHIN_BLOCK /* after the two levels of a blocked matrix: a dense mode of each block */
};

typedef struct tc_level {
    int64_t mode;
    int64_t kind;
    int64_t block;           /* the extent of a block along this mode; 0 or 1 without blocks */
    int64_t count;           /* the number of nodes, which only a compressed level must give */
    const uint32_t *starts;  /* for a compressed level, unless it is the first */
    const void *coordinates; /* for each node: int32_t, or int64_t for an extent of 2^31 or more */
} tc_level;

enum {
    /* Only the entries with i0 <= i1 <= ... are stored, each at the sum of C(ik + k, k + 1). */
    TC_SYMMETRIC = 1,
    /* Set on sparse tensors that have been checked. Clear them after changing the arrays. */
    TC_SORTED = 2, TC_UNSORTED = 4
};

/* Start from zeros, as in: tc_tensor x = {.type = TC_FLOAT64, .order = 2, ...}; */
typedef struct tc_tensor {
    int64_t type;
    int64_t order;          /* the number of modes; a number has none */
    const int64_t *shape;
    void *values;           /* sparse: one for each node of the last level */
    const int64_t *strides; /* dense: in elements; null is row-major, as results must be */
    int64_t depth;          /* sparse: the number of levels */
    const tc_level *levels;
    const uint8_t *stored;  /* blocked: whether each value is an entry, or padding; null is all */
    int64_t flags;
    void *copies, *memory;  /* the kernel's */
} tc_tensor;

/* A sparse result may point to the starts and coordinates of an operand, and not copy them. */
enum { TC_SHARE_INDICES = 1 };
enum { TC_SPARE_BLOCKS = 16 };

/* Null, or all zeros, gives the defaults. */
typedef struct tc_options {
    int64_t threads;   /* at most so many; 0 is the process's cores, whatever its CPU quota */
    void *workspace;   /* for one call at a time; if null, each call allocates its own */
    int64_t workspace_bytes;
    int64_t choices;   /* 0 or TC_SHARE_INDICES */
    void **pool;       /* kernels that get one variable, null at first, share their threads */
    /* Null, or TC_SPARE_BLOCKS pointers, null at first, in which up to 256 MiB of freed memory waits
     * to be used again. They must outlive what is to be released; then pass each to free(). */
    void **spare;
    /* cblas_sgemm and so on, of a BLAS that starts no threads. Without, generated tiles run. */
    void (*sgemm)(void), (*dgemm)(void), (*cgemm)(void), (*zgemm)(void);
} tc_options;

typedef struct tc_report {
    int64_t workspace_bytes;
    char message[504];
} tc_report;

#endif
