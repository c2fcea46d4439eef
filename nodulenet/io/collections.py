"""The public collections that can be downloaded, by the names that the Imaging Data Commons gives them."""

from typing import NamedTuple


class Collection(NamedTuple):
    """CT series, and the labels that go with them."""

    idc_id: str
    labels_id: str | None = None  # of the analysis result that holds its labels; "" for the collection's own
    is_fully_labelled: bool = False  # Then a series without labels has no lesion, and is worth having too.


COLLECTIONS = {
    "lidc": Collection("lidc_idri", "dicom_lidc_idri_nodules", is_fully_labelled=True),
    "nlstseg": Collection("nlst", "nlstseg"),
    "qin-lung-ct": Collection("qin_lung_ct", "qin_lungct_seg"),
    "4d-lung": Collection("4d_lung", ""),
    "lctsc": Collection("lctsc"),
    "lungct-diagnosis": Collection("lungct_diagnosis"),
    "acrin-flt-breast": Collection("acrin_flt_breast"),
    "lung-pet-ct-dx": Collection("lung_pet_ct_dx"),
    "nlst": Collection("nlst"),
}
