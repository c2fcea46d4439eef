"""The network. It knows tensors and voxels, and nothing of files or the world."""
