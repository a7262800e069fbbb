/* The C interface through which the compiled path calls a Communicator, with no Python and without the GIL.
 *
 * Addresses are those of dense tensors on the Communicator's device. They stay valid until the call has ended,
 * on its stream if it is `stream_ordered`, or until `abort` has returned.
 */

#ifndef ACCEL_PLUGINS_H
#define ACCEL_PLUGINS_H

#include <stddef.h>
#include <stdint.h>

/* Any other status is a failure, which `CompiledCalls.error` puts into words. */
enum { ACCEL_ENDED = 0, ACCEL_PENDING = 1 };

/* The arguments of one of Communicator's collectives. A tensor that is used in place is both. */
typedef struct {
  uint64_t code; /* from `CompiledCalls.code` */
  void* output;
  const void* input;
  uint64_t count; /* the elements of one rank's part */
  int64_t root;
} accel_collective;

typedef struct {
  uint64_t code;
  void* data;
  uint64_t count;
  int64_t tag;
  int64_t peer; /* never -1: a receive from any source is left to Python */
  int64_t is_receive;
} accel_message;

/* The first two start a call. If that is pending, they set the ticket, and `wait` is called with it until it
 * has ended or failed. Their arguments last only until they return. Only with `independent_p2p` are there
 * several at once, from any threads.
 */
typedef struct accel_calls {
  int64_t (*collective)(struct accel_calls* self, const accel_collective* call, uint64_t* ticket);
  int64_t (*transfer)(struct accel_calls* self, accel_message* messages, size_t count, uint64_t* ticket);
  int64_t (*wait)(struct accel_calls* self, uint64_t ticket, double timeout_seconds);
  void* stream; /* set before each call, to what `CompiledCalls.stream` gave for it */
} accel_calls;

#endif
