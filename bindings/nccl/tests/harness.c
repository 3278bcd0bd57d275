/* Loads the plugin, and drives one version of it as NCCL does. Ranks pass their handles through a folder.
 *
 *   harness PLUGIN VERSION FOLDER RANK SIZE SCENE [DEVICES]
 *
 * all    Every rank connects to every other on each device, all at once on one thread, and exchanges grouped receives.
 * flow   Rank 0 streams to rank 1, on its last device, until the file "stop" exists. Either may be harmed meanwhile.
 *
 * The declarations are written apart from the plugin's own, so that a slip in either shows. */
#define _GNU_SOURCE
#include <dlfcn.h>
#include <stdarg.h>
#include <stddef.h>
#include <stdint.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <unistd.h>

#define EXPECT(fact) ((fact) ? (void)0 : (fprintf(stderr, "rank %d, line %d: not %s\n", rank, __LINE__, #fact), exit(1)))
enum { HANDLE = 128, GROUP = 8, REQUESTS = 32, MOST = 8, HOST = 1, INVALID_USAGE = 5, REMOTE_ERROR = 6 };

typedef void logger(int level, unsigned long flags, const char *file, int line, const char *format, ...);

struct common {
    char *name, *pci_path;
    uint64_t guid;
    int pointers, global, flush, speed, port;
    float latency;
    int comms, receives, offload, offload_version, fused;
};

static struct table {
    const char *name;
    union {
        int (*init_10)(logger *, void *);
        int (*init_11)(void **, uint64_t, void *, logger *, void *);
    };
    int (*devices)(int *);
    int (*properties)(int, void *);
    union {
        int (*listen_10)(int, void *, void **);
        int (*listen_11)(void *, int, void *, void **);
    };
    union {
        int (*connect_10)(int, void *, void *, void **, void **);
        int (*connect_11)(void *, int, void *, void **, void **);
    };
    int (*accept)(void *, void **, void **);
    int (*reg)(void *, void *, size_t, int, void **);
    void *reg_dmabuf;
    int (*dereg)(void *, void *);
    int (*isend)(void *, void *, size_t, int, void *, void *, void **);
    int (*irecv)(void *, int, void **, size_t *, int *, void **, void **, void **);
    int (*iflush)(void *, int, void **, int *, void **, void **);
    int (*test)(void *, int *, int *);
    int (*close_send)(void *);
    int (*close_recv)(void *);
    int (*close_listen)(void *);
    void *device_mr, *consumed, *fuse;
    int (*finalize)(void *);
    int (*set_attributes)(void *, void *);
} *net;

static int version, rank, size, devices;
static const char *folder;
static void *context;

static void print_log(int level, unsigned long flags, const char *file, int line, const char *format, ...) {
    (void)flags, (void)file, (void)line;
    char text[4096];
    va_list rest;
    va_start(rest, format);
    vsnprintf(text, sizeof text, format, rest);
    va_end(rest);
    fprintf(stderr, "%s %s\n", level == 2 ? "WARN" : "INFO", text);
}

static void post(const char *name, const void *bytes, size_t len) {
    char path[512], draft[520];
    snprintf(path, sizeof path, "%s/%s", folder, name);
    snprintf(draft, sizeof draft, "%s.draft", path);
    FILE *file = fopen(draft, "w");
    EXPECT(file && fwrite(bytes, 1, len, file) == len && !fclose(file) && !rename(draft, path));
}

static int peek(const char *name, void *bytes, size_t len) {
    char path[512];
    snprintf(path, sizeof path, "%s/%s", folder, name);
    FILE *file = fopen(path, "r");
    if (file) EXPECT(fread(bytes, 1, len, file) == len && !fclose(file));
    return file != NULL;
}

/* It makes no call of the plugin's. */
static void barrier(const char *stage) {
    char name[64];
    snprintf(name, sizeof name, "%s-%d", stage, rank);
    post(name, name, 0);
    for (int other = 0; other < size; other++) {
        snprintf(name, sizeof name, "%s-%d", stage, other);
        while (!peek(name, name, 0)) usleep(2000);
    }
}

static void check_properties(int device) {
    union { struct common common; unsigned char bytes[256]; } got;
    memset(&got, 0xee, sizeof got);
    EXPECT(!net->properties(device, &got));
    /* After the list of fused devices, which has 4 or 8 places, come two sizes and what each version has added. */
    size_t sizes_at = (offsetof(struct common, fused) + 4 + (version < 12 ? 4 : 8) * 4 + 7) / 8 * 8, limits[2];
    size_t end = sizes_at + 16 + (version > 10 ? 8 : 0);
    memcpy(limits, got.bytes + sizes_at, sizeof limits);
    EXPECT(limits[0] == 1 << 30 && limits[1] == 1 << 30 && got.bytes[end] == 0xee);
    EXPECT(version == 10 || got.bytes[sizes_at + 16] == 1);
    EXPECT(version < 12 || !memcmp(got.bytes + sizes_at + 20, "\xff\xff\xff\xff", 4));
    EXPECT(got.common.pointers == HOST && got.common.receives == GROUP && got.common.speed > 0 && got.common.fused == 1);
    printf("device %d: %s, %d Mbit/s\n", device, got.common.name, got.common.speed);
}

static struct pair { void *listener, *send, *recv; char theirs[HANDLE]; } pairs[MOST][MOST];

/* As NCCL does, it never again calls `connect` or `accept` for a comm that it has, and closes each listener at once. */
static void connect_all(void) {
    char name[64], handle[HANDLE];
    void *unused = NULL;
    for (int at = 0; at < size * devices; at++) {
        int peer = at / devices, device = at % devices;
        void **listener = &pairs[peer][device].listener;
        if (peer == rank) continue;
        memset(handle, 0xee, HANDLE);
        EXPECT(!(version == 10 ? net->listen_10(device, handle, listener) : net->listen_11(context, device, handle, listener)));
        snprintf(name, sizeof name, "handle-%d-%d-%d", rank, peer, device);
        post(name, handle, HANDLE);
    }
    barrier("listening");
    for (int left = 2 * (size - 1) * devices; left > 0; usleep(100)) {
        for (int at = 0; at < size * devices; at++) {
            int peer = at / devices, device = at % devices;
            struct pair *pair = &pairs[peer][device];
            snprintf(name, sizeof name, "handle-%d-%d-%d", peer, rank, device);
            if (peer != rank && !pair->send && peek(name, pair->theirs, HANDLE)) {
                EXPECT(!(version == 10 ? net->connect_10(device, NULL, pair->theirs, &pair->send, &unused)
                                       : net->connect_11(context, device, pair->theirs, &pair->send, &unused)));
                left -= pair->send != NULL;
            }
            if (peer != rank && !pair->recv) {
                EXPECT(!net->accept(pair->listener, &pair->recv, &unused));
                if (pair->recv) EXPECT(!net->close_listen(pair->listener)), left--;
            }
        }
    }
    /* The first to be done makes no call until the last is. */
    barrier("connected");
}

static int finish(void *request, int *sizes) {
    int done = 0, status = 0;
    while (!done && !(status = net->test(request, &done, sizes))) usleep(20);
    return status;
}

static size_t length(int request, int part) {
    static const size_t lengths[] = {0, 1, 1000, 9000, 40000};
    return request == 0 && part == 3 ? 300000 : request < 2 ? lengths[(request + part) % 5] : (size_t)part;
}

static unsigned char byte(int from, int request, int part, size_t at) {
    return (unsigned char)(at % 251 + from * 64 + request * 8 + part);
}

/* A full queue of grouped receives, each larger than its send. Within a group the sends come in another order. */
static void exchange(int to, int from, int device) {
    enum { ROOM = 300001, ALL = REQUESTS * ROOM };
    unsigned char *out = malloc(ALL), *in = calloc(1, ALL), *next_out = out, *next_in = in, *places[REQUESTS][GROUP];
    void *send = pairs[to][device].send, *recv = pairs[from][device].recv, *keys[2], *sends[REQUESTS][GROUP], *recvs[REQUESTS];
    EXPECT(!net->reg(send, out, 3 * ROOM, HOST, &keys[0]) && !net->reg(recv, in, 3 * ROOM, HOST, &keys[1]));
    for (int request = 0; request < REQUESTS; request++) {
        size_t sizes[GROUP];
        int tags[GROUP];
        void *handles[GROUP];
        for (int part = GROUP - 1; part >= 0; part--) {
            size_t len = length(request, part);
            for (size_t at = 0; at < len; at++) next_out[at] = byte(rank, request, part, at);
            EXPECT(!net->isend(send, next_out, len, part - 1, keys[0], NULL, &sends[request][part]) && sends[request][part]);
            places[request][part] = next_in, sizes[part] = len + 7, tags[part] = part - 1, handles[part] = keys[1];
            next_out += len, next_in += len + 7;
        }
        recvs[request] = (void *)1; /* NCCL's hint that it may not wait for the completion */
        EXPECT(!net->irecv(recv, GROUP, (void **)places[request], sizes, tags, handles, NULL, &recvs[request]));
    }
    for (int request = 0; request < REQUESTS; request++) {
        int sizes[GROUP], sent;
        void *flush = &flush;
        EXPECT(!finish(recvs[request], sizes));
        EXPECT(!net->iflush(recv, GROUP, (void **)places[request], sizes, NULL, &flush) && !flush);
        for (int part = 0; part < GROUP; part++) {
            size_t len = length(request, part);
            EXPECT(sizes[part] == (int)len && places[request][part][len] == 0);
            for (size_t at = 0; at < len; at++) EXPECT(places[request][part][at] == byte(from, request, part, at));
            EXPECT(!finish(sends[request][part], &sent) && sent == (int)len);
        }
    }
    EXPECT(!net->dereg(send, keys[0]) && !net->dereg(recv, keys[1]));
    free(out), free(in);
}

/* A receive that is too short fails. Then both ends close with requests under way, and free their memory. */
static void misuse(void) {
    enum { LEN = 1 << 20 };
    struct pair *next = &pairs[(rank + 1) % size][0], *before = &pairs[(rank + size - 1) % size][0];
    void *out = calloc(1, LEN), *in = malloc(LEN), *request, *none;
    size_t sizes[] = {5, LEN};
    int tags[] = {0, 1}, done;
    EXPECT(!net->isend(next->send, out, 6, 0, NULL, NULL, &request) && !finish(request, NULL));
    EXPECT(!net->irecv(before->recv, 1, &in, sizes, tags, NULL, NULL, &request) && finish(request, NULL) == INVALID_USAGE);
    EXPECT(net->test(&done, &done, NULL) && net->isend(NULL, out, 1, 0, NULL, NULL, &none) && net->devices(NULL));
    barrier("misused");
    EXPECT(!net->isend(next->send, out, LEN, 1, NULL, NULL, &request));
    EXPECT(!net->irecv(before->recv, 1, &in, sizes + 1, tags + 1, NULL, NULL, &request));
    EXPECT(!net->close_send(next->send) && !net->close_recv(before->recv));
    next->send = before->recv = NULL;
    free(out), free(in);
}

static void flow(void) {
    enum { LEN = 1 << 20 };
    static unsigned char pattern[LEN + 256], got[LEN];
    struct pair *pair = &pairs[1 - rank][devices - 1];
    for (size_t at = 0; at < sizeof pattern; at++) pattern[at] = at % 251;
    for (int number = 0, len = LEN; len == LEN; number++) {
        void *request, *data = got;
        size_t room = LEN;
        int tag = 0;
        if (rank == 0) EXPECT(!net->isend(pair->send, pattern + number % 251, peek("stop", got, 0) ? 0 : LEN, 0, NULL, NULL, &request));
        if (rank == 1) EXPECT(!net->irecv(pair->recv, 1, &data, &room, &tag, NULL, NULL, &request));
        int status = finish(request, &len);
        if (status) printf("test fails with %d\n", status), exit(status == REMOTE_ERROR ? 3 : 1);
        EXPECT(rank == 0 || !memcmp(got, pattern + number % 251, len));
        if (number % 8 == 7) printf("%d MiB\n", number + 1);
    }
}

/* Between two of the sender's calls of `connect`, the receiver accepts, and closes with a request under way. */
static void abandon(void) {
    char handle[HANDLE], byte;
    void *listener, *comm = NULL, *unused = NULL, *request, *data = &byte;
    size_t room = 1;
    int tag = 0;
    if (rank == 1) {
        EXPECT(!net->listen_11(context, 0, handle, &listener));
        post("abandoned", handle, HANDLE);
        while (!comm) EXPECT(!net->accept(listener, &comm, &unused));
        EXPECT(!net->irecv(comm, 1, &data, &room, &tag, NULL, NULL, &request) && !net->close_recv(comm));
        barrier("abandoned");
    } else {
        while (!peek("abandoned", handle, HANDLE)) usleep(2000);
        EXPECT(!net->connect_11(context, 0, handle, &comm, &unused));
        barrier("abandoned");
        while (!comm) EXPECT(!net->connect_11(context, 0, handle, &comm, &unused));
        EXPECT(!net->close_send(comm));
    }
}

int main(int count, char **words) {
    EXPECT(count >= 7);
    setlinebuf(stdout);
    version = atoi(words[2]), folder = words[3], rank = atoi(words[4]), size = atoi(words[5]);
    char symbol[32];
    snprintf(symbol, sizeof symbol, "ncclNetPlugin_v%d", version);
    void *library = dlopen(words[1], RTLD_NOW | RTLD_LOCAL);
    EXPECT(library && (net = dlsym(library, symbol)) && !strcmp(net->name, "wireup") && !net->fuse);
    int traffic_class = -1;
    void *first;
    /* A process may have several communicators, and end one while another goes on. */
    if (version == 10) EXPECT(!net->init_10(print_log, NULL));
    if (version > 10) EXPECT(!net->init_11(&first, 1, &traffic_class, print_log, NULL));
    if (version > 10) EXPECT(!net->init_11(&context, 2, &traffic_class, print_log, NULL) && !net->finalize(first));
    if (version > 10) EXPECT(!net->set_attributes(context, symbol));
    EXPECT(!net->devices(&devices) && devices > 0 && devices <= MOST && size <= MOST);
    EXPECT(count == 7 || devices == atoi(words[7]));
    for (int device = 0; device < devices; device++) check_properties(device);

    connect_all();
    if (!strcmp(words[6], "flow")) {
        flow();
    } else if (!strcmp(words[6], "abandon")) {
        abandon();
    } else {
        for (int at = devices; at < size * devices; at++) {
            exchange((rank + at / devices) % size, (rank + size - at / devices) % size, at % devices);
        }
        misuse();
    }
    for (int at = 0; at < MOST * MOST; at++) {
        struct pair *pair = &pairs[at / MOST][at % MOST];
        EXPECT((!pair->send || !net->close_send(pair->send)) && (!pair->recv || !net->close_recv(pair->recv)));
    }
    EXPECT((version == 10 || !net->finalize(context)) && !dlclose(library));
    /* Version 10 has left its thread running. */
    usleep(50000);
    return 0;
}
