"""The limits of what a chest CT can be. They have a module of their own, since TorchScript reads no other numbers."""

MAX_EXTENT_MM = 4000
MAX_VOLUME_LITRES = 2000  # a whole body in the widest bore is about 1,400
MM3_IN_A_LITRE = 1e6
MIN_SPACING_MM = 0.05
MAX_SPACING_MM = 15.0
MAX_AXIS_COSINE = 0.6  # between any two axes; a tilted gantry gives up to 0.5
THICK_SLICE_MM = 3.01  # with room for rounding
INFINITY = float("inf")
# What scanners reconstruct.
NARROWEST_FIELD_MM = 100
WIDEST_FIELD_MM = 820
TALLEST_MM = 2300
# A narrow field may be a crop, unless it has as many pixels as a whole slice, or finer ones than a scanner's.
WHOLE_SLICE_PIXELS = 256
FINEST_PIXEL_MM = 0.2

# Bands of values in HU, without their ends.
LUNG_FROM_HU = -980
LUNG_TO_HU = -400
DENSE_FROM_HU = -450
SOFT_TISSUE_WITHIN_HU = 170
RAISED_TISSUE_FROM_HU = 850  # where soft tissue lies if 1024 was added
RAISED_TISSUE_TO_HU = 1200

NARROWEST_BODY_MM = 120  # Anything narrower is a crop, which need hold neither outside air nor soft tissue.
HIGHEST_AIR_HU = -300
HIGHEST_AIR_AROUND_BODY_HU = -700

# Padding that has overflowed.
LOWEST_WRAPPED_HU = 500
FEWEST_PADDED_CORNERS = 6  # of 8
HIGHEST_TISSUE_HU = 4000

# Values that are offset by 1024. Tissue is judged at one quantile of the values, and air at another.
TISSUE_QUANTILE = 0.9
AIR_QUANTILE = 0.25
RAISED_TISSUE_SHARE = 0.05
RAISED_TISSUE_OVER_LUNG = 2
RAISED_TISSUE_ABOVE_HU = 700
LOWERED_TISSUE_BELOW_HU = -700
LOWERED_AIR_BELOW_HU = -1200

# Where enough of a body is dense, a good part of that is soft tissue.
ENOUGH_DENSE_SHARE = 0.05
LEAST_SOFT_SHARE_OF_DENSE = 0.3

# Values that are cut to a window: where its ends lie, and how many voxels are heaped on each.
WINDOW_TOP_BELOW_HU = 1000
TOP_HEAP_SHARE = 0.002
WINDOW_BOTTOM_ABOVE_HU = -940
BOTTOM_HEAP_SHARE = 0.1
NOISY_SHARE = 0.2  # of neighbours in the sample that differ
