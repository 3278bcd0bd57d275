// Adds up the ranks of a job:  cc sum.c $(pkg-config --cflags --libs wireup) && mpirun -n 4 ./a.out
#include <stdio.h>
#include <wireup.h>

int main(void) {
    wireup_group_t *group;
    uint32_t rank, sum;
    if (wireup_group_join(NULL, &group) || wireup_group_rank(group, &rank) ||
        wireup_allreduce(group, &rank, &sum, 1, WIREUP_U32, WIREUP_SUM, NULL) || wireup_group_close(group)) {
        fprintf(stderr, "%s\n", wireup_error_message());
        return 1;
    }
    printf("rank %u: the sum is %u\n", rank, sum);
    return 0;
}
