// The CUDA back end, registered for CPU tensors: the op tests then run it unchanged.
#include "cuda/backend.cuh"

// There is no device to switch to, and no stream.
extern "C" {
AOTITorchError aoti_torch_create_device_guard(int32_t, DeviceGuardHandle*) { return AOTI_TORCH_SUCCESS; }
AOTITorchError aoti_torch_get_current_cuda_stream(int32_t, void**) { return AOTI_TORCH_SUCCESS; }
}

STABLE_TORCH_LIBRARY_IMPL(nodulenet, CPU, library) {
  nodulenet::Operators<nodulenet::cuda::Backend>::register_with(library);
}
