// Endpoints and agents, from C++, on ranks that pass addresses and blobs round through their group.
#include <poll.h>

#include <array>
#include <string>
#include <vector>

#include "expect.h"

static wireup_group_t *group;
static uint32_t rank, size;

// What the next rank has.
static std::vector<char> from_next(std::vector<char> mine) {
    std::vector<char> all(mine.size() * size);
    OK(wireup_allgather(group, mine.data(), mine.size(), all.data(), all.size(), WIREUP_U8, nullptr, nullptr));
    auto first = all.begin() + (rank + 1) % size * mine.size();
    return {first, first + mine.size()};
}

static void endpoints() {
    wireup_endpoint_t *endpoint;
    std::vector<char> address(WIREUP_ADDRESS_BYTES), out(100000, char(rank)), in(100001);
    uint64_t listener, next, before, send, receive;
    wireup_envelope_t envelope;
    OK(wireup_endpoint_open(nullptr, &endpoint));
    FAILS(WIREUP_USAGE, "not a listener's address", wireup_endpoint_connect(endpoint, address.data(), &next));
    FAILS(WIREUP_USAGE, "no connection 9", wireup_endpoint_send(endpoint, 9, 0, nullptr, 0, &send));
    OK(wireup_endpoint_listen(endpoint, address.data(), &listener));
    EXPECT(wireup_endpoint_accept(endpoint, listener, 0, &before) == WIREUP_TIMED_OUT);
    OK(wireup_endpoint_connect(endpoint, from_next(address).data(), &next));
    OK(wireup_endpoint_send(endpoint, next, 1, out.data(), out.size(), &send));
    OK(wireup_endpoint_accept(endpoint, listener, WIREUP_FOREVER, &before));
    OK(wireup_endpoint_close_listener(endpoint, listener));
    OK(wireup_endpoint_wait_connected(endpoint, next, WIREUP_FOREVER));

    OK(wireup_endpoint_recv(endpoint, before, 2, in.data(), in.size(), &receive));
    OK(wireup_endpoint_recall(endpoint, receive));
    EXPECT(wireup_endpoint_wait(endpoint, receive, WIREUP_FOREVER, nullptr) == WIREUP_CANCELLED);
    OK(wireup_endpoint_recv(endpoint, before, 1, in.data(), in.size(), &receive));
    for (;;) {
        pollfd watched{-1, POLLIN, 0};
        double allowed;
        OK(wireup_endpoint_poll(endpoint, &watched.fd, &allowed));
        int status = wireup_endpoint_wait(endpoint, receive, 0, &envelope);
        if (status == WIREUP_OK) break;
        EXPECT(status == WIREUP_TIMED_OUT && poll(&watched, 1, allowed == 0 ? 0 : 10) >= 0);
    }
    EXPECT(envelope.source == before && envelope.bytes == out.size() && in[99999] == char((rank + size - 1) % size));
    OK(wireup_endpoint_wait(endpoint, send, WIREUP_FOREVER, nullptr));
    OK(wireup_endpoint_disconnect(endpoint, next));
    OK(wireup_endpoint_close(endpoint, WIREUP_FOREVER));
}

static int run(wireup_remote_t *remote, int direction, wireup_block_t block, const std::string &note) {
    wireup_prepared_t *prepared;
    wireup_transfer_t *transfer;
    OK(wireup_remote_prepare(remote, direction, &block, 1, &prepared));
    OK(wireup_prepared_post(prepared, note.empty() ? nullptr : note.data(), note.size(), &transfer));
    wireup_prepared_free(prepared);
    int status = wireup_transfer_wait(transfer, WIREUP_FOREVER);
    wireup_transfer_free(transfer);
    return status;
}

static void agents() {
    constexpr size_t LEN = 70000;
    wireup_options_t *options;
    wireup_agent_t *agent;
    wireup_remote_t *remote;
    std::array<wireup_region_t *, 2> regions;
    std::vector<char> cache(LEN, char(rank)), inbox(2 * LEN), blob(600);
    size_t bytes, number;
    OK(wireup_options_new(&options));
    OK(wireup_options_set(options, "name", ("agent " + std::to_string(rank)).c_str()));
    OK(wireup_options_set(options, "peer_timeout", "120"));
    OK(wireup_agent_open(options, &agent));
    wireup_options_free(options);
    OK(wireup_agent_register(agent, cache.data(), cache.size(), WIREUP_READ, &regions[0]));
    OK(wireup_agent_register(agent, inbox.data(), inbox.size(), WIREUP_WRITE, &regions[1]));
    FAILS(WIREUP_USAGE, "not an agent's blob", wireup_agent_add_remote(agent, blob.data(), blob.size(), &remote));
    EXPECT(wireup_agent_export(agent, &regions[0], 1, nullptr, 0, &bytes) == WIREUP_BUFFER_TOO_SMALL && bytes > 25);
    OK(wireup_agent_export(agent, &regions[0], 1, blob.data(), blob.size(), &bytes));
    OK(wireup_agent_add_remote(agent, from_next(blob).data(), blob.size(), &remote));
    OK(wireup_agent_export(agent, &regions[1], 1, blob.data(), blob.size(), &bytes));
    OK(wireup_remote_add_regions(remote, from_next(blob).data(), blob.size(), &number));
    EXPECT(number == 1 && !wireup_remote_region_size(remote, 1, &bytes) && bytes == 2 * LEN);

    FAILS(WIREUP_DENIED, "out of bounds", run(remote, WIREUP_READ, {regions[1], 0, 0, 1, LEN}, "never"));
    FAILS(WIREUP_DENIED, "for that direction", run(remote, WIREUP_WRITE, {regions[1], 0, 0, 0, LEN}, "never"));
    OK(run(remote, WIREUP_READ, {regions[1], 0, 0, 0, LEN}, ""));
    OK(run(remote, WIREUP_WRITE, {regions[0], 0, 1, LEN, LEN}, "landed"));
    wireup_notification_t notification;
    OK(wireup_agent_notification(agent, WIREUP_FOREVER, &notification));
    uint32_t before = (rank + size - 1) % size;
    EXPECT(notification.from == "agent " + std::to_string(before) && notification.bytes == 6 && !memcmp(notification.data, "landed", 6));
    EXPECT(inbox[LEN - 1] == char((rank + 1) % size) && inbox[2 * LEN - 1] == char(before));
    EXPECT(wireup_agent_notification(agent, 0, &notification) == WIREUP_TIMED_OUT);
    OK(wireup_barrier(group, nullptr));
    OK(wireup_remote_remove(remote));
    OK(wireup_region_deregister(regions[0]));
    OK(wireup_agent_close(agent, WIREUP_FOREVER));
    OK(wireup_region_deregister(regions[1]));
}

int main() {
    OK(wireup_group_join(nullptr, &group));
    EXPECT(!wireup_group_rank(group, &rank) && !wireup_group_size(group, &size));
    endpoints(), agents();
    OK(wireup_group_close(group));
    printf("rank %u has passed\n", rank);
}
