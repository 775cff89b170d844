// Stands in for a ROCTx library and for an NVTX tool. It prints the ranges that it hears.

#include <stddef.h>
#include <stdio.h>

static int push(const char* label) { return fprintf(stderr, NAME " push %s\n", label); }
static int pop(void) { return fprintf(stderr, NAME " pop\n"); }

int roctxRangePushA(const char* label) { return push(label); }
int roctxRangePop(void) { return pop(); }

typedef void (*Function)(void);

struct Callbacks {
    size_t bytes;
    int (*module_table)(int module, Function*** table, unsigned* size);
};

int InitializeInjectionNvtx2(const void* (*export_table)(unsigned id)) {
    enum { CALLBACKS = 1, CORE = 1, RANGE_PUSH_A = 9, RANGE_POP = 11 };
    const struct Callbacks* callbacks = export_table(CALLBACKS);
    Function** table;
    unsigned size;
    if (!callbacks || callbacks->bytes < sizeof *callbacks) return 0;
    if (!callbacks->module_table(CORE, &table, &size) || size <= RANGE_POP) return 0;
    *table[RANGE_PUSH_A] = (Function)push;
    *table[RANGE_POP] = (Function)pop;
    return 1;
}
