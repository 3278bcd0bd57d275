// wireup's C interface. It is generated from bindings/c/src: `BLESS=1 cargo test -p wireup-c` makes it again.
//
// - A call that can fail gives WIREUP_OK or the code of its error, and wireup_error_message() says more.
// - A pointer may be null only where that is said, or where its length is 0. Any other null is WIREUP_USAGE.
// - A timeout is in seconds. A negative one, such as WIREUP_FOREVER, never passes.
// - Any thread may use a handle. None may while another closes or frees it.

#ifndef WIREUP_H
#define WIREUP_H

#include <stdbool.h>
#include <stddef.h>
#include <stdint.h>

// The direction of a transfer. Together, what others may do with a region; with neither, it is for local use.
#define WIREUP_READ 1

#define WIREUP_WRITE 2

// The longest notification.
#define WIREUP_NOTIFICATION_BYTES 4096

// The types of elements.
#define WIREUP_F16 1

#define WIREUP_BF16 2

#define WIREUP_F32 3

#define WIREUP_F64 4

#define WIREUP_BOOL 5

#define WIREUP_I8 6

#define WIREUP_I16 7

#define WIREUP_I32 8

#define WIREUP_I64 9

#define WIREUP_U8 10

#define WIREUP_U16 11

#define WIREUP_U32 12

#define WIREUP_U64 13

// The reductions.
#define WIREUP_SUM 1

#define WIREUP_PRODUCT 2

#define WIREUP_MIN 3

#define WIREUP_MAX 4

#define WIREUP_AVERAGE 5

#define WIREUP_AND 6

#define WIREUP_OR 7

#define WIREUP_XOR 8

// The size of a listener's address.
#define WIREUP_ADDRESS_BYTES 128

// In a receive: whichever rank has a message. In a split: no colour. As a result: no rank.
#define WIREUP_ANY 4294967295

// A timeout that never passes.
#define WIREUP_FOREVER -1.0

// The call has succeeded.
#define WIREUP_OK 0

// A bug in wireup.
#define WIREUP_INTERNAL 1

// A setting is malformed, missing or contradictory.
#define WIREUP_SETTINGS 10

// A call was wrong, such as a rank out of range. Nothing was done.
#define WIREUP_USAGE 11

// A message or header is over its limit. Nothing was sent.
#define WIREUP_TOO_LARGE 12

// The next message does not fit the buffer. It is still there for a larger one.
#define WIREUP_BUFFER_TOO_SMALL 13

// The call's own deadline passed. Nothing is lost, and the call can be made again.
#define WIREUP_TIMED_OUT 14

// The operation was cancelled.
#define WIREUP_CANCELLED 15

// This end has been closed.
#define WIREUP_CLOSED 16

// The group has been succeeded by its next generation.
#define WIREUP_SUPERSEDED 17

// Descriptors, memory, locked memory or a queue ran out on this machine.
#define WIREUP_EXHAUSTED 30

// The transport cannot be used on this machine, or the system refused something.
#define WIREUP_UNAVAILABLE 31

// The launcher failed, or did not answer.
#define WIREUP_LAUNCHER 50

// Ranks did not join by the deadline.
#define WIREUP_MISSING 51

// Two processes claim one rank, or ranks disagree on the size or the transport.
#define WIREUP_CONFLICT 52

// The other end turned this process away: another job, attempt, secret or version.
#define WIREUP_REFUSED 53

// The other members have given this process up, and go on without it.
#define WIREUP_EXCLUDED 54

// Too few members can be reached to agree on anything. The others may be going on.
#define WIREUP_NO_QUORUM 55

// No link to the peer could be proven.
#define WIREUP_UNREACHABLE 70

// The peer's process has gone without closing, or has been silent for the peer timeout.
#define WIREUP_PEER_FAILED 71

// The peer has closed, and this operation needed it.
#define WIREUP_PEER_LEFT 72

// A rank aborted the group, or this end a connection.
#define WIREUP_ABORTED 73

// A close ran out of time, and the peer may not have got all that was sent to it.
#define WIREUP_UNDELIVERED 74

// The peer sent something that the protocol does not allow.
#define WIREUP_PROTOCOL 75

// An agent has turned a transfer down: a block is out of bounds, or its key is revoked or lacks the right.
#define WIREUP_DENIED 76

// One party to one-sided transfers. Its thread serves the others.
typedef struct wireup_agent_t wireup_agent_t;

// One process's end of any number of connections. Nothing moves unless it is polled or waited on.
typedef struct wireup_endpoint_t wireup_endpoint_t;

// The ranks of a job, or some of them.
typedef struct wireup_group_t wireup_group_t;

// Settings that take the place of the launcher's and of the WIREUP_ variables.
typedef struct wireup_options_t wireup_options_t;

// A list of blocks that can be posted any number of times.
typedef struct wireup_prepared_t wireup_prepared_t;

// Memory that has been registered with an agent.
typedef struct wireup_region_t wireup_region_t;

// A connection to another agent, with the regions that its blobs have named, numbered from 0.
typedef struct wireup_remote_t wireup_remote_t;

// A posted send, receive or collective. It has the caller's memory until a wait has ended it, or it is freed.
typedef struct wireup_request_t wireup_request_t;

// A posted transfer.
typedef struct wireup_transfer_t wireup_transfer_t;

// Word from another agent.
typedef struct wireup_notification_t {
    // The name that the sender gives itself.
    char from[256];
    size_t bytes;
    uint8_t data[WIREUP_NOTIFICATION_BYTES];
} wireup_notification_t;

// All of a message but its bytes.
typedef struct wireup_envelope_t {
    // The rank that sent it, or its connection.
    uint64_t source;
    uint64_t tag;
    // Its length.
    size_t bytes;
} wireup_envelope_t;

// One stretch of this agent's memory, and one of a remote agent's.
typedef struct wireup_block_t {
    const struct wireup_region_t *local;
    size_t local_offset;
    // The number of the remote's region.
    size_t remote;
    size_t remote_offset;
    size_t bytes;
} wireup_block_t;

#ifdef __cplusplus
extern "C" {
#endif // __cplusplus

// Opens an agent with the WIREUP_ variables and `options`, which may be null.
int wireup_agent_open(const struct wireup_options_t *options, struct wireup_agent_t **agent);

// Registers memory, which has to stay until it is deregistered.
int wireup_agent_register(const struct wireup_agent_t *agent,
                          void *data,
                          size_t bytes,
                          int access,
                          struct wireup_region_t **region);

// Revokes a region's key, fails the transfers that use it, and frees the handle. Nothing lands there afterwards.
int wireup_region_deregister(struct wireup_region_t *region);

// Writes the blob with which another agent reaches this one and these regions. `bytes` gets its length, also with
// WIREUP_BUFFER_TOO_SMALL. It takes at most 512 bytes, and 25 for each region.
int wireup_agent_export(const struct wireup_agent_t *agent,
                        struct wireup_region_t *const *regions,
                        size_t count,
                        void *blob,
                        size_t capacity,
                        size_t *bytes);

// Waits for the next notification.
int wireup_agent_notification(const struct wireup_agent_t *agent,
                              double timeout,
                              struct wireup_notification_t *notification);

// Serves others for that long, and at least once. Only an agent that has the option "manual" needs it.
int wireup_agent_progress(const struct wireup_agent_t *agent, double seconds);

// Waits for its own transfers, takes leave, and frees it, also if it fails. Its other handles have still to be freed.
int wireup_agent_close(struct wireup_agent_t *agent, double timeout);

// Gives every rank the reduction of all inputs, element by element.
//
// For every collective: if `request` is null it blocks, and otherwise it is posted. If `input` is `output` it works in
// place. `counts` has the length of each rank's block, or is null for equal blocks.
int wireup_allreduce(const struct wireup_group_t *group,
                     const void *input,
                     void *output,
                     size_t count,
                     int element,
                     int reduction,
                     struct wireup_request_t **request);

// Gives `root` the reduction of all inputs. The other ranks' `output` may be null.
int wireup_reduce(const struct wireup_group_t *group,
                  const void *input,
                  void *output,
                  size_t count,
                  int element,
                  int reduction,
                  uint32_t root,
                  struct wireup_request_t **request);

// Overwrites `data` on every rank with that of `root`.
int wireup_broadcast(const struct wireup_group_t *group,
                     void *data,
                     size_t count,
                     int element,
                     uint32_t root,
                     struct wireup_request_t **request);

// Gives each rank its block of the reduction of all inputs. In place, that replaces its block of the input.
int wireup_reduce_scatter(const struct wireup_group_t *group,
                          const void *input,
                          size_t input_count,
                          void *output,
                          size_t output_count,
                          int element,
                          int reduction,
                          const size_t *counts,
                          struct wireup_request_t **request);

// Gives every rank the inputs of all, as blocks. In place, a rank's input is its block of the output.
int wireup_allgather(const struct wireup_group_t *group,
                     const void *input,
                     size_t input_count,
                     void *output,
                     size_t output_count,
                     int element,
                     const size_t *counts,
                     struct wireup_request_t **request);

// Gives `root` the inputs of all, as blocks. If any rank has `counts`, all must, though only the root's matter.
int wireup_gather(const struct wireup_group_t *group,
                  const void *input,
                  size_t input_count,
                  void *output,
                  size_t output_count,
                  int element,
                  uint32_t root,
                  const size_t *counts,
                  struct wireup_request_t **request);

// Gives each rank its block of the input of `root`. `counts` is as for wireup_gather().
int wireup_scatter(const struct wireup_group_t *group,
                   const void *input,
                   size_t input_count,
                   void *output,
                   size_t output_count,
                   int element,
                   uint32_t root,
                   const size_t *counts,
                   struct wireup_request_t **request);

// Makes block j of rank i's input block i of rank j's output. Both lists of counts are null, or neither is.
int wireup_alltoall(const struct wireup_group_t *group,
                    const void *input,
                    size_t input_count,
                    void *output,
                    size_t output_count,
                    int element,
                    const size_t *send_counts,
                    const size_t *receive_counts,
                    struct wireup_request_t **request);

// Opens an endpoint with the WIREUP_ variables and `options`, which may be null.
int wireup_endpoint_open(const struct wireup_options_t *options, struct wireup_endpoint_t **endpoint);

// Opens a listener, and writes the WIREUP_ADDRESS_BYTES that others need to connect to it.
int wireup_endpoint_listen(const struct wireup_endpoint_t *endpoint, void *address, uint64_t *listener);

// Closes a listener. The connections that it has given go on.
int wireup_endpoint_close_listener(const struct wireup_endpoint_t *endpoint, uint64_t listener);

// Starts a connection over every rail that leads to `address`. What is posted on it waits until it is up.
int wireup_endpoint_connect(const struct wireup_endpoint_t *endpoint, const void *address, uint64_t *connection);

// Waits until a connection has been proven. From then on the other end's accept needs no further call here.
int wireup_endpoint_wait_connected(const struct wireup_endpoint_t *endpoint, uint64_t connection, double timeout);

// Waits for the next proven connection at a listener.
int wireup_endpoint_accept(const struct wireup_endpoint_t *endpoint,
                           uint64_t listener,
                           double timeout,
                           uint64_t *connection);

// Posts a send. It has the caller's memory until a wait has ended it.
int wireup_endpoint_send(const struct wireup_endpoint_t *endpoint,
                         uint64_t connection,
                         uint64_t tag,
                         const void *data,
                         size_t bytes,
                         uint64_t *operation);

// Posts a receive for the next message with `tag`, on the same terms.
int wireup_endpoint_recv(const struct wireup_endpoint_t *endpoint,
                         uint64_t connection,
                         uint64_t tag,
                         void *data,
                         size_t capacity,
                         uint64_t *operation);

// Waits for a send or a receive. After WIREUP_TIMED_OUT it goes on, and any other result ends it. `envelope` may be null.
int wireup_endpoint_wait(const struct wireup_endpoint_t *endpoint,
                         uint64_t operation,
                         double timeout,
                         struct wireup_envelope_t *envelope);

// Has a send or a receive end soon, even if its peer is frozen. A wait then gives WIREUP_CANCELLED, or its result.
int wireup_endpoint_recall(const struct wireup_endpoint_t *endpoint, uint64_t operation);

// For an event loop: does what is due, and says which descriptor to sleep on, and for how long at most.
int wireup_endpoint_poll(const struct wireup_endpoint_t *endpoint, int *descriptor, double *timeout);

// Closes one connection. What was sent is still delivered.
int wireup_endpoint_disconnect(const struct wireup_endpoint_t *endpoint, uint64_t connection);

// Closes every connection, waits for that, and frees the endpoint, also if the timeout passes.
int wireup_endpoint_close(struct wireup_endpoint_t *endpoint, double timeout);

// Joins the job that the launcher, the WIREUP_ variables and `options` describe, and waits until every rank has.
// `options` may be null.
int wireup_group_join(const struct wireup_options_t *options, struct wireup_group_t **group);

// This process's rank in the group.
int wireup_group_rank(const struct wireup_group_t *group, uint32_t *rank);

// How many ranks it has.
int wireup_group_size(const struct wireup_group_t *group, uint32_t *size);

// This rank's place among those of its host.
int wireup_group_local_rank(const struct wireup_group_t *group, uint32_t *rank);

// The ranks of each colour become a group, in order of `key`. With the colour WIREUP_ANY, `part` becomes null.
int wireup_group_split(const struct wireup_group_t *group, uint32_t colour, int64_t key, struct wireup_group_t **part);

// The group of `ranks`, in that order. Only those call it, and it waits for nobody.
int wireup_group_subgroup(const struct wireup_group_t *group,
                          const uint32_t *ranks,
                          size_t count,
                          struct wireup_group_t **part);

// Moves a group that has the option "manual", for up to `timeout`.
int wireup_group_progress(const struct wireup_group_t *group, double timeout);

// Fails the whole job, on every rank, with WIREUP_ABORTED and this reason. The group has still to be closed.
int wireup_group_abort(const struct wireup_group_t *group, const char *reason);

// Delivers what was sent, leaves, and frees the group, also if it fails.
int wireup_group_close(struct wireup_group_t *group);

// Sends a message from the caller's memory. One over 32 KiB ends only once it has been received. If `request` is null it
// blocks, and otherwise it is posted.
int wireup_send(const struct wireup_group_t *group,
                uint32_t to,
                uint64_t tag,
                const void *data,
                size_t bytes,
                struct wireup_request_t **request);

// Receives the next message with `tag` from a rank, or from WIREUP_ANY. If `request` is null it blocks, and fills in
// `envelope`, which may be null. Otherwise it is posted.
int wireup_recv(const struct wireup_group_t *group,
                uint32_t from,
                uint64_t tag,
                void *data,
                size_t capacity,
                struct wireup_envelope_t *envelope,
                struct wireup_request_t **request);

// Waits for a message with `tag`, and leaves it for a receive.
int wireup_probe(const struct wireup_group_t *group,
                 uint32_t from,
                 uint64_t tag,
                 double timeout,
                 struct wireup_envelope_t *envelope);

// Ends once every rank has entered it. If `request` is null it blocks, and otherwise it is posted.
int wireup_barrier(const struct wireup_group_t *group, struct wireup_request_t **request);

// Makes options with none set.
int wireup_options_new(struct wireup_options_t **options);

// Sets one, such as "timeout" to "60". docs/c.md lists them. A name or a value that means nothing is an error.
int wireup_options_set(struct wireup_options_t *options, const char *name, const char *value);

// Frees them. What was opened with them goes on. Null is allowed.
void wireup_options_free(struct wireup_options_t *options);

// Whether every member says `ok`. All survivors get the same answer. Like the next two, it needs the option "policy" to
// be "recover", and can be called again after a timeout.
int wireup_group_agree(const struct wireup_group_t *group, bool ok, double timeout, bool *answer);

// The next generation, without the members that are gone or that are in `without`. The old group has still to be closed.
int wireup_group_shrink(const struct wireup_group_t *group,
                        const uint32_t *without,
                        size_t count,
                        double timeout,
                        struct wireup_group_t **next);

// Like wireup_group_shrink(), and admits those who are waiting. They get the highest ranks.
int wireup_group_grow(const struct wireup_group_t *group, double timeout, struct wireup_group_t **next);

// How many processes wait to be admitted.
int wireup_group_waiting(const struct wireup_group_t *group, uint32_t *count);

// How many generations came before this one.
int wireup_group_generation(const struct wireup_group_t *group, uint64_t *generation);

// The rank that a member had in the generation before, or WIREUP_ANY for a newcomer.
int wireup_group_previous_rank(const struct wireup_group_t *group, uint32_t rank, uint32_t *previous);

// Waits for it. After WIREUP_TIMED_OUT it goes on, so a timeout of 0 tests it. Any other result is given once. A receive
// fills in `envelope`, which may be null.
int wireup_request_wait(const struct wireup_request_t *request,
                        double timeout,
                        struct wireup_envelope_t *envelope);

// Frees it, and ends it first if it has not ended, even if its peer is frozen. A send is then received whole or not at
// all. A collective that is cut short fails the group's later ones. Null is allowed.
void wireup_request_free(struct wireup_request_t *request);

// The version of the library, such as "0.1.0".
const char *wireup_version(void);

// The name of a code, such as "peer-failed". No release changes a code or its name, but a later one may add some.
const char *wireup_error_name(int code);

// One line on the last error of this thread, for people. It lasts until the thread's next error.
const char *wireup_error_message(void);

// How many ranks that error blames. As many of them as fit are written to `ranks`.
size_t wireup_error_blamed(uint32_t *ranks, size_t capacity);

// After a receive has given WIREUP_BUFFER_TOO_SMALL, the length of its message. Otherwise 0.
size_t wireup_error_needed_bytes(void);

// Begins to connect to the agent that exported `blob`, and waits for nothing.
int wireup_agent_add_remote(const struct wireup_agent_t *agent,
                            const void *blob,
                            size_t bytes,
                            struct wireup_remote_t **remote);

// Adds the regions of a later blob of the same agent's. `first` gets the number of the first of them.
int wireup_remote_add_regions(const struct wireup_remote_t *remote, const void *blob, size_t bytes, size_t *first);

// How many bytes one of its regions has.
int wireup_remote_region_size(const struct wireup_remote_t *remote, size_t region, size_t *bytes);

// Ends the connection, and frees the handle. Its transfers that have not ended fail with WIREUP_CANCELLED.
int wireup_remote_remove(struct wireup_remote_t *remote);

// Makes a list of blocks ready to post. An empty one only notifies.
int wireup_remote_prepare(const struct wireup_remote_t *remote,
                          int direction,
                          const struct wireup_block_t *blocks,
                          size_t count,
                          struct wireup_prepared_t **prepared);

// Starts the transfer. Unless `notification` is null, the remote agent gets it once the transfer has ended there.
int wireup_prepared_post(const struct wireup_prepared_t *prepared,
                         const void *notification,
                         size_t bytes,
                         struct wireup_transfer_t **transfer);

// Frees it. Its transfers go on. Null is allowed.
void wireup_prepared_free(struct wireup_prepared_t *prepared);

// Waits until every byte is in place. After WIREUP_TIMED_OUT it goes on, so a timeout of 0 tests it.
int wireup_transfer_wait(const struct wireup_transfer_t *transfer, double timeout);

// Frees it. If it has not ended, it goes on. Null is allowed.
void wireup_transfer_free(struct wireup_transfer_t *transfer);

#ifdef __cplusplus
}  // extern "C"
#endif  // __cplusplus

#endif  /* WIREUP_H */
