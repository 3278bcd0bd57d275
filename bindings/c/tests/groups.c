// Messages, collectives, sub-groups and recovery, on three ranks.
#include "expect.h"

enum { SIZE = 3, LARGE = 100000 };
static uint32_t rank;

static void mistakes(wireup_group_t *group) {
    wireup_options_t *options;
    uint32_t number = 0, blamed;
    OK(wireup_options_new(&options));
    FAILS(WIREUP_USAGE, "no option \"colour\"", wireup_options_set(options, "colour", "red"));
    FAILS(WIREUP_SETTINGS, "\"soon\" is no number", wireup_options_set(options, "timeout", "soon"));
    FAILS(WIREUP_USAGE, "null", wireup_options_set(options, "job", NULL));
    wireup_options_free(options), wireup_options_free(NULL), wireup_request_free(NULL);
    FAILS(WIREUP_USAGE, "null", wireup_group_join(NULL, NULL));
    FAILS(WIREUP_USAGE, "null", wireup_group_rank(NULL, &number));
    FAILS(WIREUP_USAGE, "null", wireup_group_size(group, NULL));
    FAILS(WIREUP_USAGE, "null", wireup_send(group, 0, 0, NULL, 1, NULL));
    FAILS(WIREUP_USAGE, "null", wireup_allreduce(group, &number, NULL, 1, WIREUP_U32, WIREUP_SUM, NULL));
    FAILS(WIREUP_USAGE, "null", wireup_request_wait(NULL, 0, NULL));
    FAILS(WIREUP_USAGE, "null", wireup_group_close(NULL));
    FAILS(WIREUP_USAGE, "no memory has", wireup_allreduce(group, &number, &number, SIZE_MAX / 2, WIREUP_U32, WIREUP_SUM, NULL));
    FAILS(WIREUP_USAGE, "overlap", wireup_allreduce(group, &number, (char *)&number + 1, 2, WIREUP_U8, WIREUP_SUM, NULL));
    FAILS(WIREUP_USAGE, "no type 99", wireup_broadcast(group, &number, 1, 99, 0, NULL));
    FAILS(WIREUP_USAGE, "rank 7", wireup_send(group, 7, 0, NULL, 0, NULL));
    EXPECT(wireup_error_blamed(&blamed, 1) == 0 && !strcmp(wireup_error_name(WIREUP_NO_QUORUM), "no-quorum"));
}

static void messages(wireup_group_t *group) {
    uint32_t next = (rank + 1) % SIZE, before = (rank + SIZE - 1) % SIZE;
    char *out = malloc(LARGE), *in = malloc(LARGE);
    wireup_request_t *send, *receive;
    wireup_envelope_t envelope;
    memset(out, 'a' + rank, LARGE);
    OK(wireup_send(group, next, 5, out, LARGE, &send));
    OK(wireup_probe(group, WIREUP_ANY, 5, WIREUP_FOREVER, &envelope));
    EXPECT(envelope.source == before && envelope.bytes == LARGE);
    EXPECT(wireup_recv(group, before, 5, in, 1, NULL, NULL) == WIREUP_BUFFER_TOO_SMALL && wireup_error_needed_bytes() == LARGE);
    OK(wireup_recv(group, before, 5, in, LARGE, &envelope, NULL));
    EXPECT(in[0] == (char)('a' + before) && in[LARGE - 1] == in[0]);
    OK(wireup_request_wait(send, WIREUP_FOREVER, NULL));
    wireup_request_free(send);

    // A receive that is freed lets go of its memory, and the next one gets the message.
    OK(wireup_recv(group, before, 6, out, LARGE, NULL, &receive));
    EXPECT(wireup_request_wait(receive, 0, NULL) == WIREUP_TIMED_OUT);
    wireup_request_free(receive), free(out);
    OK(wireup_barrier(group, NULL));
    OK(wireup_recv(group, WIREUP_ANY, 6, in, LARGE, NULL, &receive));
    OK(wireup_send(group, next, 6, "hello", 6, NULL));
    OK(wireup_request_wait(receive, 600, &envelope));
    EXPECT(envelope.source == before && envelope.tag == 6 && envelope.bytes == 6 && !strcmp(in, "hello"));
    wireup_request_free(receive), free(in);
}

static void collectives(wireup_group_t *group) {
    const size_t counts[] = {1, 2, 3}, mine[] = {rank + 1, rank + 1, rank + 1};
    const int32_t me = rank, ramp[] = {0, 1, 1, 2, 2, 2}, same[] = {me, me, me, me, me, me, me, me, me};
    int32_t out[9] = {me};
    OK(wireup_broadcast(group, out, 1, WIREUP_I32, 2, NULL));
    EXPECT(out[0] == 2);
    OK(wireup_reduce(group, &me, rank == 1 ? out : NULL, 1, WIREUP_I32, WIREUP_SUM, 1, NULL));
    EXPECT(out[0] == (rank == 1 ? 3 : 2));
    OK(wireup_allgather(group, same, rank + 1, out, 6, WIREUP_I32, counts, NULL));
    EXPECT(!memcmp(out, ramp, sizeof ramp));
    OK(wireup_reduce_scatter(group, ramp, 6, out, rank + 1, WIREUP_I32, WIREUP_SUM, counts, NULL));
    EXPECT(out[rank] == 3 * me);
    OK(wireup_scatter(group, ramp, 6, out, rank + 1, WIREUP_I32, 0, counts, NULL));
    EXPECT(out[rank] == me);
    OK(wireup_gather(group, &me, 1, out, 3, WIREUP_I32, 2, NULL, NULL));
    EXPECT(rank != 2 || (out[0] == 0 && out[1] == 1 && out[2] == 2));
    OK(wireup_alltoall(group, same, 3 * (rank + 1), out, 6, WIREUP_I32, mine, counts, NULL));
    EXPECT(!memcmp(out, ramp, sizeof ramp));

    float *gradients = malloc(LARGE * sizeof(float));
    wireup_request_t *requests[2];
    for (int at = 0; at < LARGE; at++) gradients[at] = at + rank;
    OK(wireup_allreduce(group, gradients, gradients, LARGE, WIREUP_F32, WIREUP_MAX, &requests[0]));
    OK(wireup_barrier(group, &requests[1]));
    for (int at = 0; at < 2; at++) OK(wireup_request_wait(requests[at], WIREUP_FOREVER, NULL)), wireup_request_free(requests[at]);
    for (int at = 0; at < LARGE; at++) EXPECT(gradients[at] == at + 2);
    free(gradients);
}

static void subgroups(wireup_group_t *group) {
    wireup_group_t *parts[2] = {NULL, NULL};
    const uint32_t ranks[] = {2, 0};
    OK(wireup_group_split(group, rank == 1 ? WIREUP_ANY : 0, -(int64_t)rank, &parts[0]));
    EXPECT((parts[0] == NULL) == (rank == 1));
    if (rank != 1) OK(wireup_group_subgroup(group, ranks, 2, &parts[1]));
    for (int at = 0; at < 2 && rank != 1; at++) {
        uint32_t first = rank;
        OK(wireup_broadcast(parts[at], &first, 1, WIREUP_U32, 0, NULL));
        EXPECT(first == 2);
        OK(wireup_group_close(parts[at]));
    }
}

// Rank 0 leaves, and the others go on in the next generation.
static void recovery(wireup_group_t *group) {
    wireup_group_t *next;
    uint32_t number, blamed = 9;
    uint64_t generation;
    bool answer;
    OK(wireup_group_agree(group, rank != 1, WIREUP_FOREVER, &answer));
    EXPECT(!answer && !wireup_group_waiting(group, &number) && number == 0);
    if (rank == 0) {
        OK(wireup_group_close(group));
        return;
    }
    EXPECT(wireup_recv(group, 0, 0, NULL, 0, NULL, NULL) == WIREUP_PEER_LEFT && wireup_error_blamed(&blamed, 1) == 1 && blamed == 0);
    OK(wireup_group_shrink(group, NULL, 0, WIREUP_FOREVER, &next));
    OK(wireup_group_close(group));
    EXPECT(!wireup_group_previous_rank(next, 0, &number) && number == 1);
    OK(wireup_group_grow(next, WIREUP_FOREVER, &group));
    OK(wireup_group_close(next));
    EXPECT(!wireup_group_generation(group, &generation) && generation == 2);
    OK(wireup_allreduce(group, &rank, &number, 1, WIREUP_U32, WIREUP_SUM, NULL));
    EXPECT(number == 3);
    OK(wireup_group_close(group));
}

int main(void) {
    wireup_options_t *options;
    wireup_group_t *group;
    uint32_t size;
    OK(wireup_options_new(&options));
    OK(wireup_options_set(options, "policy", "recover"));
    OK(wireup_options_set(options, "peer_timeout", " 120 "));
    OK(wireup_group_join(options, &group));
    wireup_options_free(options);
    EXPECT(!wireup_group_rank(group, &rank) && !wireup_group_size(group, &size) && size == SIZE);
    mistakes(group), messages(group), collectives(group), subgroups(group), recovery(group);
    printf("wireup %s: rank %u has passed\n", wireup_version(), rank);
    return 0;
}
