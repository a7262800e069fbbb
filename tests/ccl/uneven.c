/* The stand-in library with RCCL's all-to-all in unequal parts. */
#include "../../templates/ccl/standin/standin.c"

int uneven_calls;

int standinAlltoAllv(char *input, size_t *input_counts, size_t *input_offsets, char *output, size_t *output_counts,
                     size_t *output_offsets, int dtype, Comm *comm, void *stream) {
    size_t width = WIDTH[dtype];
    uneven_calls++;
    FOR_EACH_RANK(peer) {
        char *from = input + input_offsets[peer] * width, *to = output + output_offsets[peer] * width;
        if (peer == comm->rank) {
            memmove(to, from, input_counts[peer] * width);
        } else {
            post(comm, POLLOUT, peer, from, input_counts[peer] * width);
            post(comm, POLLIN, peer, to, output_counts[peer] * width);
        }
    }
    return launch(comm);
}
