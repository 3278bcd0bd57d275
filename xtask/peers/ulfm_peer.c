// The workload `recover` on Open MPI's fault tolerance: mpirun --with-ft ulfm -n N ulfm
#include <mpi.h>
#include <mpi-ext.h>
#include <signal.h>
#include <stdio.h>
#include <time.h>

static double now(void) {
    struct timespec time;
    clock_gettime(CLOCK_REALTIME, &time);
    return time.tv_sec + time.tv_nsec * 1e-9;
}

// How many took part, or 0.
static int count(MPI_Comm comm) {
    int one = 1, sum;
    return MPI_Allreduce(&one, &sum, 1, MPI_INT, MPI_SUM, comm) == MPI_SUCCESS ? sum : 0;
}

int main(int argc, char **argv) {
    MPI_Comm world = MPI_COMM_WORLD, survivors;
    int rank, size;
    MPI_Init(&argc, &argv);
    MPI_Comm_set_errhandler(world, MPI_ERRORS_RETURN);
    MPI_Comm_rank(world, &rank);
    MPI_Comm_size(world, &size);
    for (int step = 0; step < 20; step++) count(world);
    double death = now() + 0.3;
    MPI_Bcast(&death, 1, MPI_DOUBLE, 0, world);
    if (rank == size - 1) {
        struct timespec until = {(time_t)death, (long)((death - (time_t)death) * 1e9)};
        clock_nanosleep(CLOCK_REALTIME, TIMER_ABSTIME, &until, NULL);
        raise(SIGKILL);
    }
    while (count(world)) {}
    MPIX_Comm_revoke(world);
    if (MPIX_Comm_shrink(world, &survivors) != MPI_SUCCESS || count(survivors) != size - 1) return 1;
    double took = now() - death, longest;
    MPI_Allreduce(&took, &longest, 1, MPI_DOUBLE, MPI_MAX, survivors);
    if (rank == 0) printf("recover %.2f ms\n", longest * 1e3), fflush(stdout);
    return MPI_Finalize();
}
