// The operators' signatures. They live in C++ so that libtorch can load them without Python.
#include <torch/csrc/stable/library.h>
#include <torch/csrc/stable/tensor.h>

STABLE_TORCH_LIBRARY(nodulenet, library) {
  library.def(
      "roi_align_3d_forward(Tensor input, Tensor rois, float spatial_scale, int d, int h, int w, "
      "int sampling_ratio, bool aligned=True) -> Tensor");
  library.def(
      "roi_align_3d_backward(Tensor grad, Tensor rois, float spatial_scale, int d, int h, int w, "
      "SymInt N, SymInt C, SymInt D, SymInt H, SymInt W, int sampling_ratio, bool aligned=True, "
      "bool deterministic=False) -> Tensor");
  library.def(
      "layer_norm_forward(Tensor input, Tensor? weight, Tensor? bias, float eps, int activation, bool training) "
      "-> (Tensor, Tensor, Tensor)");
  library.def(
      "layer_norm_into(Tensor(a!) output, Tensor input, Tensor? weight, Tensor? bias, float eps, int activation) -> ()");
  library.def(
      "layer_norm_backward(Tensor grad, Tensor input, Tensor? weight, Tensor? bias, Tensor offset, Tensor rstd, "
      "int activation, bool for_input, bool for_parameters) -> (Tensor, Tensor, Tensor)");
  library.def("nms_3d(Tensor sorted_boxes, float iou_threshold) -> Tensor");
  library.def("conv_3x3x3(Tensor input, Tensor weight, Tensor bias, bool relu) -> Tensor");
  library.def("conv_3x3x3_weight_gradient(Tensor input, Tensor grad) -> Tensor");
  library.def(
      "conv_int8(Tensor input, Tensor weight, Tensor scale, Tensor bias, Tensor? shortcut, int stride, int zero) -> Tensor");
  library.def("sample_grids(Tensor volume, Tensor z, Tensor y, Tensor x) -> Tensor");
}
