// Registers the CPU kernels.
#include "../common/operators.h"
#include "cpu_only_operators.h"
#include "layer_norm.h"
#include "nms.h"
#include "roi_align.h"

namespace nodulenet::cpu {

struct Backend {
  explicit Backend(const Tensor&) {}

  static int64_t layer_norm_parts(int64_t rows) { return cpu::layer_norm_parts(rows); }
  static int64_t nms_words(int64_t) { return 0; }

  template <class... Arguments>
  void roi_align_forward(Arguments... arguments) const {
    cpu::roi_align_forward(arguments...);
  }

  template <class T, class A>
  void roi_align_backward(Volume<const T> grad, const A* rois, Volume<A> sums, Pooling pooling,
                          bool /* always deterministic */) const {
    cpu::roi_align_backward(grad, rois, sums, pooling);
  }

  template <class... Arguments>
  void layer_norm_forward(Arguments... arguments) const {
    cpu::layer_norm_forward(arguments...);
  }

  template <class... Arguments>
  void layer_norm_backward(Arguments... arguments) const {
    cpu::layer_norm_backward(arguments...);
  }

  template <class A>
  void nms(const A* boxes, int64_t count, A threshold, bool* keep, uint64_t*) const {
    cpu::nms(boxes, count, threshold, keep);
  }
};

}  // namespace nodulenet::cpu

STABLE_TORCH_LIBRARY_IMPL(nodulenet, CPU, library) {
  nodulenet::Operators<nodulenet::cpu::Backend>::register_with(library);
  library.impl("conv_3x3x3", TORCH_BOX(&nodulenet::cpu::conv_3x3x3));
  library.impl("conv_3x3x3_weight_gradient", TORCH_BOX(&nodulenet::cpu::conv_3x3x3_weight_gradient));
  library.impl("conv_int8", TORCH_BOX(&nodulenet::cpu::conv_int8));
  library.impl("sample_grids", TORCH_BOX(&nodulenet::cpu::sample_grids));
}
