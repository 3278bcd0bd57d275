/* The workloads of docs/performance.md on MPI. Rank 0 prints one "name value unit" line. */
#include <mpi.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>

enum { WINDOW = 64, WARMUP = 10 };
static int rank, size;

static void mesh(void) {
    int *got = calloc(size, sizeof *got);
    MPI_Request *requests = calloc(2 * size, sizeof *requests);
    int posted = 0;
    for (int peer = 0; peer < size; peer++) {
        if (peer == rank) continue;
        MPI_Irecv(&got[peer], 1, MPI_INT, peer, 0, MPI_COMM_WORLD, &requests[posted++]);
        MPI_Isend(&rank, 1, MPI_INT, peer, 0, MPI_COMM_WORLD, &requests[posted++]);
    }
    MPI_Waitall(posted, requests, MPI_STATUSES_IGNORE);
    for (int peer = 0; peer < size; peer++)
        if (peer != rank && got[peer] != peer) MPI_Abort(MPI_COMM_WORLD, 1);
    MPI_Barrier(MPI_COMM_WORLD);
}

static void pingpong(char *buffer, int bytes) {
    if (rank == 0) MPI_Send(buffer, bytes, MPI_BYTE, 1, 0, MPI_COMM_WORLD);
    MPI_Recv(buffer, bytes, MPI_BYTE, 1 - rank, 0, MPI_COMM_WORLD, MPI_STATUS_IGNORE);
    if (rank == 1) MPI_Send(buffer, bytes, MPI_BYTE, 0, 0, MPI_COMM_WORLD);
}

static void window(char *buffer, int bytes) {
    MPI_Request requests[WINDOW];
    char ack = 0;
    for (int i = 0; i < WINDOW; i++) {
        if (rank == 0) MPI_Isend(buffer, bytes, MPI_BYTE, 1, 0, MPI_COMM_WORLD, &requests[i]);
        else MPI_Irecv(buffer, bytes, MPI_BYTE, 0, 0, MPI_COMM_WORLD, &requests[i]);
    }
    MPI_Waitall(WINDOW, requests, MPI_STATUSES_IGNORE);
    if (rank == 0) MPI_Recv(&ack, 1, MPI_BYTE, 1, 1, MPI_COMM_WORLD, MPI_STATUS_IGNORE);
    else MPI_Send(&ack, 1, MPI_BYTE, 0, 1, MPI_COMM_WORLD);
}

static void barrier(char *buffer, int bytes) {
    (void)buffer, (void)bytes;
    MPI_Barrier(MPI_COMM_WORLD);
}

static void *result;

static void allreduce(char *buffer, int bytes) {
    MPI_Allreduce(buffer, result, bytes / (int)sizeof(float), MPI_FLOAT, MPI_SUM, MPI_COMM_WORLD);
}

static void alltoall(char *buffer, int bytes) {
    MPI_Alltoall(buffer, bytes / size, MPI_BYTE, result, bytes / size, MPI_BYTE, MPI_COMM_WORLD);
}

static double seconds_per_step(void (*step)(char *, int), int bytes, int steps) {
    char *buffer = malloc(bytes + 1);
    memset(buffer, 1, bytes + 1);
    result = calloc(bytes + 1, 1);
    for (int i = 0; step == allreduce && i < bytes / (int)sizeof(float); i++) ((float *)buffer)[i] = 1;
    for (int i = 0; i < WARMUP; i++) step(buffer, bytes);
    double start = MPI_Wtime();
    for (int i = 0; i < steps; i++) step(buffer, bytes);
    return (MPI_Wtime() - start) / steps;
}

int main(int argc, char **argv) {
    MPI_Init(&argc, &argv);
    MPI_Comm_rank(MPI_COMM_WORLD, &rank);
    MPI_Comm_size(MPI_COMM_WORLD, &size);
    const char *workload = argc > 1 ? argv[1] : "mesh";
    int bytes = argc > 2 ? atoi(argv[2]) : 8, steps = argc > 3 ? atoi(argv[3]) : 1000;

    if (!strcmp(workload, "mesh")) {
        mesh();
    } else if (!strcmp(workload, "latency")) {
        double step = seconds_per_step(pingpong, bytes, steps);
        if (rank == 0) printf("latency %.3f us\n", step / 2 * 1e6);
    } else if (!strcmp(workload, "stream")) {
        double step = seconds_per_step(window, bytes, steps);
        if (rank == 0) printf("stream %.0f msg/s\n", WINDOW / step);
    } else if (!strcmp(workload, "barrier")) {
        double step = seconds_per_step(barrier, 0, steps);
        if (rank == 0) printf("barrier %.3f us\n", step * 1e6);
    } else if (!strcmp(workload, "allreduce")) {
        double step = seconds_per_step(allreduce, bytes, steps);
        if (*(float *)result != size) MPI_Abort(MPI_COMM_WORLD, 1);
        if (rank == 0) printf("allreduce %.3f us\n", step * 1e6);
    } else if (!strcmp(workload, "alltoall")) {
        double step = seconds_per_step(alltoall, bytes, steps);
        if (rank == 0) printf("alltoall %.3f us\n", step * 1e6);
    } else {
        MPI_Abort(MPI_COMM_WORLD, 2);
    }
    return MPI_Finalize();
}
