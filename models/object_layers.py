"""The settings of `select`, as `training/learn_selection.py` learns them."""

from dpyseg.models.selection import Closeness, ObjectLayer

PLAIN_LAYER = ObjectLayer(
    terms=(
        Closeness(variance=0.213, frame=2.47, place=11.2, embedding=0.819, colour=0.0966),
        Closeness(variance=0.173, frame=5.56, place=5.36, embedding=0.396, colour=12.8),
        Closeness(variance=0.224, frame=3.6, place=153.0, embedding=0.0479, colour=0.119),
    ),
    groups=(0.108, 0.116, 0.0918, 0.14, 0.275, 0.181, 0.0418, 0.0236),
    group_frame=4.71,
    mean=-0.213,
    box_mean=0.416,
    box_frame=0.7,
    box_leak=3.89,
    noise=0.0457,
    doubt=0.145,
    weights={"colour_words": 1.56, "embedding_words": 0.496},
    concentration=0.369,
    bond=2.16,
    sharpness=1.46,
    rim=1.42,
    temperature=6.25,
)
#: For images that DINOv2-small has seen.
GUIDED_LAYER = ObjectLayer(
    terms=(
        Closeness(
            variance=0.188, frame=2.51, place=2.79, embedding=0.632, colour=0.15, patches=3.71
        ),
        Closeness(
            variance=0.139, frame=1.25, place=3.57, embedding=0.316, colour=6.31, patches=1.09
        ),
        Closeness(
            variance=0.0927, frame=0.435, place=73.9, embedding=0.0464, colour=0.203, patches=0.245
        ),
    ),
    groups=(0.0844, 0.173, 0.182, 0.174, 0.116, 0.12, 0.0934, 0.0448),
    group_frame=4.85,
    mean=-0.262,
    box_mean=0.252,
    box_frame=0.7,
    box_leak=3.82,
    noise=0.0939,
    doubt=0.245,
    weights={"colour_words": 0.982, "embedding_words": 0.309, "patches_words": 0.567},
    concentration=0.247,
    bond=2.67,
    sharpness=2.38,
    rim=0.559,
    temperature=6.5,
)
