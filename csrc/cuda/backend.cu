// Registers the CUDA kernels. This is a library of its own, which a torch without CUDA never loads.
#include "backend.cuh"

STABLE_TORCH_LIBRARY_IMPL(nodulenet, CUDA, library) {
  nodulenet::Operators<nodulenet::cuda::Backend>::register_with(library);
}
