// An NVTX tool that prints each call. Like some real ones, it answers every push with an error.
#include <stddef.h>
#include <stdint.h>
#include <stdio.h>

typedef struct {
    uint16_t version, size;
    uint32_t category;
    int32_t color_type;
    uint32_t color;
    int32_t payload_type, reserved;
    int64_t payload;
    int32_t message_type;
    const char *message;
} Attributes;

typedef void (*Function)(void);
typedef struct {
    size_t size;
    int (*module_table)(int module, Function ***table, unsigned *size);
} Callbacks;

enum { CALLBACKS = 1, CORE = 1, START = 4, END = 7, PUSH = 8, POP = 11 };

static void print(const char *call, const Attributes *range) {
    printf("%s %s", call, range->message);
    if (range->color_type) printf(" #%08x", range->color);
    if (range->payload_type) printf(" =%lld", (long long)range->payload);
    putchar('\n');
}

static int push(const Attributes *range) { print("push", range); return -1; }
static int pop(void) { puts("pop"); return -1; }
static uint64_t start(const Attributes *range) { print("start", range); return 42; }
static void end(uint64_t token) { printf("end %d\n", (int)token); }

int InitializeInjectionNvtx2(const void *(*export_table)(uint32_t)) {
    const Callbacks *callbacks = export_table(CALLBACKS);
    Function **table;
    unsigned size;
    if (!callbacks->module_table(CORE, &table, &size)) return 0;
    *table[START] = (Function)start;
    *table[END] = (Function)end;
    *table[PUSH] = (Function)push;
    *table[POP] = (Function)pop;
    return 1;
}
