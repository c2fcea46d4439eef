"""The DICOM codes of a nodule's attributes. Those that the Imaging Data Commons uses for LIDC come first."""

from nodulenet.core.attributes import Code, own_code

VOLUME = Code("118565006", "SCT", "Volume")
DIAMETER = Code("81827009", "SCT", "Diameter")
LONG_AXIS = Code("103339001", "SCT", "Long axis")
SHORT_AXIS = Code("103340004", "SCT", "Short axis")
ATTENUATION = Code("112031", "DCM", "Attenuation Coefficient")
CERTAINTY = Code("111012", "DCM", "Certainty of Finding")
TEXTURE = Code("C41144", "NCIt", "Texture")
TYPES = {
    "solid": Code("RID50151", "RADLEX", "solid pulmonary nodule"),
    "part-solid": Code("RID50152", "RADLEX", "part-solid pulmonary nodule"),
    "non-solid": Code("RID50153", "RADLEX", "non-solid pulmonary nodule"),
}

LOWEST_ATTENUATION = Code("112179", "DCM", "Minimum Attenuation Coefficient")
HIGHEST_ATTENUATION = Code("112180", "DCM", "Maximum Attenuation Coefficient")
SPICULATED = Code("112136", "DCM", "Spiculated")
CANCER = Code("111047", "DCM", "Probability of cancer")
SUM_OF_VOXELS = Code("126030", "DCM", "Sum of segmented voxel method for volume")
LOBE = Code("31094006", "SCT", "Lobe of lung")
_UPPER_LOBE = Code("45653009", "SCT", "Upper lobe of lung")
_LOWER_LOBE = Code("90572001", "SCT", "Lower lobe of lung")
# The side is the finding site's laterality.
LOBES = {
    "RUL": _UPPER_LOBE,
    "RML": Code("72481006", "SCT", "Middle lobe of right lung"),
    "RLL": _LOWER_LOBE,
    "LUL": _UPPER_LOBE,
    "LLL": _LOWER_LOBE,
}

OF_A_SPHERE = own_code("sphere", "Diameter of a sphere of equal volume")
MEAN_OF_AXES = own_code("mean_of_axes", "Mean of the long and the short axis")
BROCK_MODEL = own_code("brock", "Brock (PanCan) full model with spiculation")
CALCIFIED = own_code("calcified", "Probability of calcification")
CALCIFICATION = own_code("calcification", "Pattern of calcification")
PLANE = own_code("plane", "Plane of the long and the short axis")
SOLID_PART = own_code("solid_part", "Diameter of the solid component")
SOLID_AXIS = own_code("solid_axis", "Longest diameter of the solid component")
PLEURAL_GAP = own_code("pleural_gap", "Distance from the pleura")
LOBE_CERTAINTY = own_code("lobe_certainty", "Certainty of the lobe")
