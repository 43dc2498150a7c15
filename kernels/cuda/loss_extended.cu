// The kernels of loss.cuh that stream a loss with extras.
#include "loss.cuh"

#define STREAMING_KERNELS(T)                                                                                 \
    SCANNER(loss_scan_extended_##T, T, true)                                                                 \
    WRITER(loss_from_logits_extended_##T, T, true, true)

FOR_FLOATS(STREAMING_KERNELS)
